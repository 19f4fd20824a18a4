from .animation import Animation, animate
from .cars import bicycle, dubins_car
from .entries import Entry, catalogue
from .flight import planar_quadrotor, quadrotor, rendezvous
from .mechanics import from_energy
from .pendulums import acrobot, cart_pole, pendulum, two_link_arm
from .sketch import sketched
from .textbook import double_integrator, mountain_car, van_der_pol
from .urdf import from_urdf, link_position
