//! Where `ucx.conf` is looked for, and whose files are obeyed there.
//!
//! A setting can make the process write to a file. So a `ucx.conf` that is merely found counts only if nobody but a
//! trusted user can have written it, or made the links that lead to it.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{env, iter};

/// As many as the kernel follows.
const MOST_LINKS: usize = 40;

/// A path at which a file may be.
pub(super) struct Place {
    pub path: PathBuf,
    /// Who is trusted here, besides this process's user and root.
    keeper: Option<u32>,
}

/// The places, in rising order of precedence.
pub(super) fn all() -> Vec<Place> {
    let owner = |path: &Path| fs::metadata(path).ok().map(|metadata| metadata.uid());
    let place = |directory: PathBuf, keeper| Place { path: directory.join("ucx.conf"), keeper };
    // A directory that the system or the user has chosen for settings may be an administrator's.
    let chosen = |directory: PathBuf| place(directory.clone(), owner(&directory));
    let mut places = vec![chosen("/etc/ucx".into())];
    if !crate::sys::image::is_privileged() {
        let variable = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        // Whoever owns this code could change more than its settings.
        let installed =
            |image: PathBuf| Some(place(image.parent()?.parent()?.join("etc/ucx"), owner(&image)));
        places.extend(crate::sys::image::path().and_then(installed));
        places.extend(variable("HOME").map(|home| place(home, None)));
        places.extend(variable("UCX_CONFIG_DIR").map(chosen));
        places.push(place(".".into(), None));
    }
    places
}

impl Place {
    /// What tells its file from all others, if it has one.
    pub fn identity(&self) -> Option<(u64, u64)> {
        fs::metadata(&self.path).ok().map(|metadata| (metadata.dev(), metadata.ino()))
    }

    /// The file's bytes, or why it is not to be obeyed.
    pub fn read(&self) -> io::Result<Vec<u8>> {
        let mut file = self.open()?;
        // These look at what was opened, so replacing the file meanwhile gains nothing.
        let metadata = file.metadata()?;
        self.check_owner("it", &metadata)?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        } else if others_can_write(&file, &metadata) {
            return Err(io::Error::other("other users can write to it (see `chmod go-w`)"));
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).map(|_| bytes)
    }

    /// Follows only the links of trusted users, and does not wait for a pipe's writer.
    fn open(&self) -> io::Result<File> {
        let mut path = self.path.clone();
        for _ in 0..MOST_LINKS {
            let metadata = fs::symlink_metadata(&path)?;
            if !metadata.is_symlink() {
                break;
            }
            self.check_owner("a link to it", &metadata)?;
            path = path.with_file_name(fs::read_link(&path)?);
        }
        File::options()
            .read(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY)
            .open(path)
    }

    fn check_owner(&self, what: &str, metadata: &Metadata) -> io::Result<()> {
        let (user, owner) = (rustix::process::geteuid().as_raw(), metadata.uid());
        if iter::chain([0, user], self.keeper).any(|trusted| trusted == owner) {
            Ok(())
        } else {
            Err(io::Error::other(format!("{what} belongs to another user (uid {owner})")))
        }
    }
}

/// Whether anyone but its owner may write to `file`.
fn others_can_write(file: &File, metadata: &Metadata) -> bool {
    // With an access list, the group's bits bound what the users on that list may do.
    let has_list = || rustix::fs::fgetxattr(file, "system.posix_acl_access", &mut [0u8; 0]).is_ok();
    metadata.mode() & libc::S_IWOTH != 0
        || (metadata.mode() & libc::S_IWGRP != 0
            && (has_list() || !super::accounts::is_private_group(metadata.gid(), metadata.uid())))
}
