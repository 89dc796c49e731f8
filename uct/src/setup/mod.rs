//! Options, and the domains that they select.
