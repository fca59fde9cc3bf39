"""What the build needs besides CMake. It is part of the sdist, and is not installed."""
