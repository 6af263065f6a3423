"""The job queue creates jobs, schedules them and leases them to workers."""
