"""The errors that say that code cannot be traced as a whole, though it may be right as Python."""


class Untraceable(Exception):
    pass


class UntraceableTypeError(Untraceable, TypeError):
    pass


class UntraceableValueError(Untraceable, ValueError):
    pass
