"""The deadline drill: many submissions arrive while each dependency of the server fails."""
