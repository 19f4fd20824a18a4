from .method import HJB as HJB
from .reach import SafetyFilter as SafetyFilter
from .solution import HJBSolution as HJBSolution
