"""Every use of a private torch API by the backend, so that an upgrade breaks this package alone."""
