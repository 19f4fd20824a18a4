from .method import HJB
from .reach import SafetyFilter
from .solution import HJBSolution
