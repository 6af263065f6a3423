"""Tests of extracting the chosen option from English and Chinese replies."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scoring.text.choice_parser import parse_choice
from scoring.text.choices import LETTERS, format_lettered_options

EMOTIONS = [
    "sadness",
    "fear",
    "anger",
    "neutral",
    "happiness",
    "surprise",
    "disgust",
    "contempt",
    "boredom",
    "ridicule",
]
SOUNDS = ["A cough", "A sigh", "Rain on a roof", "Rain"]
CHINESE_OPTIONS = ["高兴", "难过", "先难过，后高兴", "维生素A"]


def parse_letter(reply, options=EMOTIONS, **keyword_arguments):
    index = parse_choice(reply, options, **keyword_arguments)
    return None if index is None else LETTERS[index]


@pytest.mark.parametrize(
    "reply",
    [
        "B",
        "b",
        " B.\n",
        "(B)",
        "**B**",
        "Ｂ",
        "B) fear",
        "Fear",
        "fear (B)",
        "The answer is B",
        "THE ANSWER IS B",
        "the answer is b.",
        "Answer:\nB",
        '{"answer": "B", "reason": "C is close"}',
        "<answer>B</answer>",
        "<b>B</b>",
        r"$\boxed{\text{B}}$",
        "<think>The answer is A.</think>B",
        "I think it's B.",
        "I'd go with option B, as I hear a tremor, i.e. a shaky voice.",
        "A shaky voice like this suggests B.",
        "A tremor runs through it, so the speaker feels fear.",
        "B. A person in anger would be louder.",
        "B because C would be louder",
        "B\nA is wrong because it is slower. C is wrong too.",
        "B. A and C are wrong.",
        "The answer is B, A and C are wrong.",
        "The answer is B, C ignores the tone.",
        "The answer is B, not C.",
        "The answer is not A, it is B.",
        "It is neither A nor C. B.",
        "A, C and D are wrong, which leaves B.",
        "Option A is incorrect. Option B is correct.",
        "It is fear rather than anger or sadness.",
        "Fear. The words speak of happiness.",
        "C is tempting, but B fits best.",
        "C has some merit and D has less, so B.",
        "The answer is A. Wait, the voice shakes. The answer is B.",
        "A. sadness\nB. fear\nC. anger\n\nAnswer: B",
        "Answer: B\nA. sadness: too slow\nC. anger: too loud",
        "If the answer were C it would be louder. I choose B.",
        "No, B.",
        "The answer is B. The words sound cheerful, so happiness. But the voice trembles.",
        "The answer is B. Option A is the closest distractor, but misses the fear.",
        "The answer is B. If you go by the words, the answer would be C.",
        "Let me go through each option:\nA. sadness: no\nB. fear: yes\n**Answer: B**",
        "Here the emotion is **B. fear**. The words suggest happiness (E).",
        "My guess would be B, although C is close.",
        "Between A and B, I lean towards B.",
        "B is more likely than C.",
        "While C might seem right, the tremor points to B.",
        "At first I thought A, but it's actually B.",
        "A? No. B.",
        "B?",
        "While I cannot be sure, B is right. C is close.",
        "Although it is faint I hear fear.",
        "The answer is C. Sorry, I meant B.",
        "The answer is C... no wait, B.",
        "The answer is A. Actually, no. It's B.",
        "B. You might think the answer is C, but the voice shakes.",
        "B. The second best answer is C.",
        "The least likely is C. The most likely is B.",
        "I don't hear anger or sadness. I hear fear.",
        "Speaker A is scared: B",
        "The second option.",
        "A) ✗ B) ✓ C) ✗",
        "Reasoning: A is slow, C is loud.\nConclusion: B",
        "<thinking>The answer is A.</thinking>B",
        "İİİ fear",
    ],
)
def test_the_choice_is_extracted_from_an_english_reply(reply):
    assert parse_letter(reply) == "B"


@pytest.mark.parametrize(
    "reply",
    [
        "答案是B",
        "答案：Ｂ。",
        "我选b",
        "【B】",
        "B、难过",
        "难过",
        "选项A错误，选项B正确",
        "A项不正确，B项正确，C项错误。",
        "A、C、D均错误，故选B。",
        "答案是B，A不符合语气。",
        "不是A，而是B。",
        "不选A，选B",
        "答案是B。她声音发抖，因此无法选A。",
        "我们来分析每个选项：\nA. 太简单\nB. 有哭腔\n答案：B",
        "她并不高兴，听起来很难过。",
        "B。因为她一开始很高兴。",
        "最符合的是选项B，选项C忽略了结尾。",
        "选A？不对，最终答案是B。",
        "A和B之间，我更倾向于B。",
        "比起A，B更合适。",
        "虽然她说的话很高兴，但语气是难过的。",
        "很多人会误选A，其实是B。",
        "本来想选C，但B才是对的。",
        "答案是A。抱歉，说错了，应该是B。",
        "答案是C，哦不，是B。",
        "B。有人可能会选A，但语气不对。",
        "不得不选B",
        "虽然不确定，B是对的。A太积极。",
        "答案選B，不選A。",
        "選第二項",
        "逐项判断：\nA. 太积极\nB. 符合\n答案：B",
    ],
)
def test_the_choice_is_extracted_from_a_chinese_reply(reply):
    assert parse_letter(reply, CHINESE_OPTIONS) == "B"


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "AREA",
        "K",
        "AB",
        "I cannot hear a voice.",
        "A or B",
        "A/B",
        "A, B, C, D",
        "A\nB\nC",
        "The answer is A or B.",
        "The answer is B, or maybe C.",
        "The answer is B (or C).",
        "B, but it could also be C.",
        "The answer is A. The answer is B.",
        "A is correct. B is correct.",
        "Both B and C are correct.",
        "It sounds like anger, with some fear.",
        "B. anger",
        "The answer is B: anger.",
        "Not B.",
        "<think>It might be B, or maybe",
        "It isn't anger.",
        "A. sadness: slow speech.\nB. fear: a tremor.",
        format_lettered_options(EMOTIONS),
        "答案是A或B",
        "选A、B",
        "答案是B，也可能是C",
        "A和B都正确",
        "选项A错误",
        "B, although it could be C.",
        "It is somewhere between fear and anger.",
        "Is it A? Is it B?",
        "B is definitely not the answer.",
        "B is the least likely.",
        "I don't believe that it is B.",
        "I would never go with B.",
        "Vitamin C is good for you.",
        "不是A就是B",
        "我不觉得答案是B",
        "B不太可能",
    ],
)
def test_a_reply_that_hedges_or_chooses_nothing_is_unparsed(reply):
    assert parse_letter(reply) is None


@pytest.mark.parametrize(
    ("reply", "options", "expected_letter"),
    [
        ("Anger", EMOTIONS, "C"),
        ("The answer is A because it is slow.", EMOTIONS, "A"),
        ("A sadness", EMOTIONS, "A"),
        ("Answer: A The speaker sobs", EMOTIONS, "A"),
        ("I have no idea.", ["Yes", "No"], None),
        ("No, I hear none.", ["Yes", "No"], "B"),
        ("I", EMOTIONS, "I"),
        ("I think the answer is I.", EMOTIONS, "I"),
        ("J. ridicule", EMOTIONS, "J"),
        ("A sigh", SOUNDS, "B"),
        ("The answer is: A sigh.", SOUNDS, "B"),
        ("I hear one long sigh.", SOUNDS, "B"),
        ("A. A cough", SOUNDS, "A"),
        ("It is rain on a roof", SOUNDS, "C"),
        ("A train", SOUNDS, None),
        ("她先难过，后高兴。", CHINESE_OPTIONS, "C"),
        ("是维生素A", CHINESE_OPTIONS, "D"),
        ("It is 3.14", ["3", "14", "3.14"], "C"),
        ("答案是C", ["", "", "", ""], "C"),
    ],
)
def test_option_letters_are_distinguished_from_words_and_option_text(
    reply, options, expected_letter
):
    assert parse_letter(reply, options) == expected_letter


@pytest.mark.parametrize("reply", ["选项A正确，选项B错误", "错误的是B", "A是对的。答案是B"])
def test_a_question_may_ask_for_the_false_statement(reply):
    assert parse_letter(reply, CHINESE_OPTIONS, question="下列说法错误的是") == "B"


def test_an_option_is_matched_by_its_alias():
    assert parse_letter("She sounds angry.", aliases={"angry": "anger", "glad": "joy"}) == "C"


@pytest.mark.parametrize(
    "piece",
    [
        " ",
        "A ",
        "B,",
        "answer is ",
        "not ",
        "(",
        "选",
        "B or ",
        "or-",
        "选项",
        "be ",
        "while ",
        "虽然",
        "\u0301\u0316",
        "\n",
    ],
)
def test_a_reply_of_20000_characters_is_parsed_to_the_end(piece):
    reply = "C " + piece * (20_000 // len(piece)) + "x. So the final answer is D."
    assert parse_letter(reply) == "D"


@given(
    st.lists(st.sampled_from([*"ABab,.(\n或选", " or ", "not ", "answer is ", "fear"])), st.text()
)
def test_any_reply_gives_an_option_or_none(pieces, arbitrary_text):
    assert parse_choice("".join(pieces) + arbitrary_text, [*EMOTIONS[:2], arbitrary_text]) in (
        None,
        0,
        1,
        2,
    )


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("The second one", "B"),
        ("Second one, I think.", "B"),
        ("option two", "B"),
        ("I'd go with option 3.", "C"),
        ("Choice number ten.", "J"),
        ("The answer is the 5th option.", "E"),
        ("Not the first one. The answer is the second one.", "B"),
        ("选第二个", "B"),
        ("我选第3个。", "C"),
        ("应该是第二个吧", "B"),
        ("选项二正确", "B"),
        ("The first one or the second one.", None),
        ("For a second one might wonder.", None),
        ("第二个人在说话", None),
        ("这些选项一样难", None),
        ("Option 2.5", None),
    ],
)
def test_option_is_recognized_by_its_number(reply, expected):
    assert parse_letter(reply) == expected


def test_number_beyond_the_last_option_chooses_none():
    assert parse_letter("option five", SOUNDS) is None
