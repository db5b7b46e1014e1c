"""Pipeline parallelism: the timetable, and the loop that follows it."""
