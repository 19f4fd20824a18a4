from .cars import bicycle, dubins_car
from .entries import Entry, catalogue
from .flight import planar_quadrotor, quadrotor, rendezvous
from .pendulums import acrobot, cart_pole, pendulum, two_link_arm
from .sketch import Sketch, sketched
from .textbook import double_integrator, mountain_car, van_der_pol
