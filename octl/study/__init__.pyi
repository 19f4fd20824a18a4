from .comparison import compare
from .convergence import convergence
from .report import Report
from .rows import Row
from .sweeps import Failure, sweep
