from .animation import Animation as Animation
from .animation import animate as animate
from .cars import bicycle as bicycle
from .cars import dubins_car as dubins_car
from .entries import Entry as Entry
from .entries import catalogue as catalogue
from .flight import planar_quadrotor as planar_quadrotor
from .flight import quadrotor as quadrotor
from .flight import rendezvous as rendezvous
from .mechanics import from_energy as from_energy
from .pendulums import acrobot as acrobot
from .pendulums import cart_pole as cart_pole
from .pendulums import pendulum as pendulum
from .pendulums import two_link_arm as two_link_arm
from .sketch import sketched as sketched
from .textbook import double_integrator as double_integrator
from .textbook import mountain_car as mountain_car
from .textbook import van_der_pol as van_der_pol
from .urdf import from_urdf as from_urdf
from .urdf import link_position as link_position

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
