from .animation import Animation, animate
from .cars import bicycle, dubins_car
from .entries import Entry, catalogue
from .flight import planar_quadrotor, quadrotor, rendezvous
from .mechanics import from_energy
from .pendulums import acrobot, cart_pole, pendulum, two_link_arm
from .sketch import sketched
from .textbook import double_integrator, mountain_car, van_der_pol
from .urdf import from_urdf, link_position

__all__ = [
    "Animation",
    "Entry",
    "acrobot",
    "animate",
    "bicycle",
    "cart_pole",
    "catalogue",
    "double_integrator",
    "dubins_car",
    "from_energy",
    "from_urdf",
    "link_position",
    "mountain_car",
    "pendulum",
    "planar_quadrotor",
    "quadrotor",
    "rendezvous",
    "sketched",
    "two_link_arm",
    "van_der_pol",
]
