import pytest

from duplex_sim.transport.receive_cpu_time import MIN_HISTORY_READS, ReceiveCpuTime


def test_cpu_time_of_many_short_reads_is_summed():
    receive_cpu_time = ReceiveCpuTime()
    for read_number in range(1, 21):
        receive_cpu_time.record_read(1 + 0.004 * read_number, 0.004)
    assert receive_cpu_time.get_cpu_s_since(1) == pytest.approx(0.08)


@pytest.mark.parametrize(
    ("deadline", "expected_cpu_s"), [(0.5, 0.04), (1.03, 0.01), (1.04, 0), (30, 0)]
)
def test_only_cpu_time_after_the_deadline_is_counted(deadline, expected_cpu_s):
    receive_cpu_time = ReceiveCpuTime()
    receive_cpu_time.record_read(1.04, 0.04)
    assert receive_cpu_time.get_cpu_s_since(deadline) == pytest.approx(expected_cpu_s)


def test_cpu_time_stays_correct_after_old_reads_are_evicted():
    receive_cpu_time = ReceiveCpuTime()
    for second in range(1, 3 * MIN_HISTORY_READS + 1):
        receive_cpu_time.record_read(second, 0.001)
    assert receive_cpu_time.get_cpu_s_since(3 * MIN_HISTORY_READS - 9.5) == pytest.approx(0.01)
