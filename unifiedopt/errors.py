"""The errors and the warning that unifiedopt raises. Each error is also the fitting built-in."""


class UnifiedOptError(Exception):
    """Base of every error that unifiedopt raises on purpose."""


class InvalidValueError(UnifiedOptError, ValueError):
    """An argument is of the right kind, but its value, shape or structure cannot be used."""


class InvalidTypeError(UnifiedOptError, TypeError):
    """An argument is of the wrong kind, or is not one that the call takes."""


class RowIndexError(InvalidValueError, IndexError):
    """A sparse gradient names a row that its weight does not have."""


class MissingDependencyError(UnifiedOptError, ImportError):
    """A framework or an optional package is needed and cannot be imported."""


class UnsupportedError(UnifiedOptError, RuntimeError):
    """The call cannot give the right result in this set-up."""


class UnifiedOptWarning(UserWarning):
    """The call works, but probably not as its author meant."""
