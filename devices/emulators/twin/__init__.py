"""An SO-101 in MuJoCo, with a table, a cube and two cameras, which the emulated servos move."""
