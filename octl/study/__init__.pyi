from .comparison import compare
from .convergence import convergence
from .report import Report, Row
from .sweeps import Failure, sweep
