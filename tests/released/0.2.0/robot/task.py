"""Track a speed. `s` has the sketch's channels by name: s.position (rad), s.speed (rad/s) and s.current (A)."""


def goal(rng):
    return rng.uniform(-15, 15)


def reward(s):  # per second
    return -abs(s.speed - s.goal)


def observe(s):
    return s.speed, s.goal - s.speed
