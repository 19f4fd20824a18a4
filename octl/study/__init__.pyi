from .comparison import compare as compare
from .orders import convergence as convergence
from .report import Report as Report
from .rows import Row as Row
from .sweeps import Failure as Failure
from .sweeps import sweep as sweep
