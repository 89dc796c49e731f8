//! What the system's databases say of users and groups.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::ptr;

/// Room for the strings of one entry. A group that needs more has members.
const ROOM: usize = 4096;

/// Whether the group `gid` is the user `uid`'s own, as on systems whose usual umask is 002: it has the user's name,
/// and no other member.
pub(super) fn is_private_group(gid: u32, uid: u32) -> bool {
    let (mut user, mut group) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let (mut found_user, mut found_group) = (ptr::null_mut(), ptr::null_mut());
    let [mut user_text, mut group_text] = [[0 as c_char; ROOM]; 2];
    // SAFETY: each call gets an entry and room of the stated size. It leaves its last argument null, or points it to
    // that entry, whose strings and null-ended list of members are then in the room.
    unsafe {
        libc::getpwuid_r(uid, user.as_mut_ptr(), user_text.as_mut_ptr(), ROOM, &mut found_user);
        libc::getgrgid_r(gid, group.as_mut_ptr(), group_text.as_mut_ptr(), ROOM, &mut found_group);
        let (Some(user), Some(group)) = (found_user.as_ref(), found_group.as_ref()) else { return false };
        let members =
            (0..).map(|index| group.gr_mem.add(index).read_unaligned()).take_while(|name| !name.is_null());
        members.chain([group.gr_name]).all(|name| CStr::from_ptr(name) == CStr::from_ptr(user.pw_name))
    }
}

/// The name of this process's user, or else the number.
pub(crate) fn user_name() -> String {
    let uid = rustix::process::geteuid().as_raw();
    let (mut user, mut found, mut text) = (MaybeUninit::uninit(), ptr::null_mut(), [0 as c_char; ROOM]);
    // SAFETY: the call gets an entry and room of the stated size. It leaves `found` null, or points it to that entry,
    // whose name is then in the room.
    unsafe {
        libc::getpwuid_r(uid, user.as_mut_ptr(), text.as_mut_ptr(), ROOM, &mut found);
        found
            .as_ref()
            .map_or_else(|| uid.to_string(), |user| CStr::from_ptr(user.pw_name).to_string_lossy().into())
    }
}
