"""`midstride doctor`: checks that a world will run well on this machine. It moves nothing."""

from midstride.commands.doctor.command import doctor as doctor
from midstride.commands.doctor.device import check_device as check_device
