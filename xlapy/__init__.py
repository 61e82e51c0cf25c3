from xlapy.errors import XlapyError
from xlapy.hlo.parser import parse
