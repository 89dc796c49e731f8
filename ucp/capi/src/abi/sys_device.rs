//! Devices on the host's bus.

/// A device's number. rucx numbers none, and always gives `UCS_SYS_DEVICE_ID_UNKNOWN`.
pub type ucs_sys_device_t = u8;
