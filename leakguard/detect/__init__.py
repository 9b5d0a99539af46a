"""Stage 2: functions of numbers that say whether memory grows, and for how long it will last."""
