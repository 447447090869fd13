"""The SO-101 arm: its calibration, its kinematics, and its way from rest to rest."""
