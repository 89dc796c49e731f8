//! Whose `ucx.conf` is obeyed. Giving a file away needs root.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, lchown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use rstest::rstest;
use rustix::fs::{CWD, FileType, Mode, XattrFlags, mknodat, setxattr};

use super::*;
use crate::support::in_child;

const STRANGER: Option<u32> = Some(54321);

#[derive(Clone, Copy, Debug)]
enum Place {
    Current,
    Home,
    Chosen,
}

/// Writes a file, lets `change` alter it, and checks that it is then obeyed, or skipped with a warning that has `why`.
fn check(places: &[Place], change: fn(&Path), why: Option<&str>) {
    let prepare = |command: &mut Command| {
        let root = PathBuf::from_iter([env!("CARGO_TARGET_TMPDIR"), thread::current().name().unwrap()]);
        let (folder, file) = (root.join("folder"), root.join("folder/ucx.conf"));
        _ = fs::remove_dir_all(&root);
        fs::create_dir_all(&folder).unwrap();
        fs::write(&file, "UCX_TLS=tcp").unwrap();
        set_mode(&file, 0o644);
        change(&file);
        command.env_remove("UCX_TLS").env_remove("UCX_CONFIG_DIR").env("HOME", &root).current_dir(&root);
        for place in places {
            match place {
                Place::Current => command.current_dir(&folder),
                Place::Home => command.env("HOME", &folder),
                Place::Chosen => command.env("UCX_CONFIG_DIR", &folder),
            };
        }
    };
    in_child(prepare, || {
        let mut config = Config::default();
        let mut warnings = warnings(&ucs::config::load(&mut config, None).unwrap());
        warnings.retain(|warning| warning.contains("ucx.conf"));
        assert_eq!(config.transports, [if why.is_some() { "all" } else { "tcp" }]);
        assert_eq!(warnings.len(), why.iter().len(), "{warnings:?}");
        assert!(
            why.is_none_or(|why| warnings[0].contains(&format!("ucx.conf is ignored: {why}"))),
            "{warnings:?}"
        );
    });
}

fn set_mode(file: &Path, mode: u32) {
    fs::set_permissions(file, Permissions::from_mode(mode)).unwrap();
}

/// Moves `file` to `name`, and leaves a link of `owner`'s. Gives the new path.
fn link(file: &Path, name: &str, owner: Option<u32>) -> PathBuf {
    fs::rename(file, file.with_file_name(name)).unwrap();
    symlink(name, file).unwrap();
    lchown(file, owner, None).unwrap();
    file.with_file_name(name)
}

fn share_with_a_group(file: &Path) {
    chown(file, None, STRANGER).unwrap();
    set_mode(file, 0o664);
}

fn share_by_access_list(file: &Path) {
    // The kernel's format: a version, then a tag, rights and an id for the owner, a user, the group, the mask and others.
    let entries = [(0x01, 6, None), (0x02, 6, STRANGER), (0x04, 4, None), (0x10, 6, None), (0x20, 4, None)];
    let words =
        entries.into_iter().flat_map(|(tag, rights, id)| [tag | rights << 16, id.unwrap_or(u32::MAX)]);
    let list = Vec::from_iter([2].into_iter().chain(words).flat_map(u32::to_le_bytes));
    setxattr(file, "system.posix_acl_access", &list, XattrFlags::empty()).unwrap();
}

fn replace_with_a_pipe(file: &Path) {
    fs::remove_file(file).unwrap();
    mknodat(CWD, file, FileType::Fifo, Mode::RUSR, 0).unwrap();
}

fn give_away_with_its_folder(file: &Path) {
    chown(file, STRANGER, None).unwrap();
    chown(file.parent().unwrap(), STRANGER, None).unwrap();
}

#[rstest]
#[case::foreign(|file: &Path| chown(file, STRANGER, None).unwrap(), "it belongs to another user (uid 54321)")]
#[case::open_to_all(|file: &Path| set_mode(file, 0o646), "other users can write")]
#[case::group(share_with_a_group, "other users can write")]
#[case::access_list(share_by_access_list, "other users can write")]
#[case::foreign_link(|file: &Path| drop(link(file, "ours", STRANGER)), "a link to it belongs to another user")]
#[case::second_link(|file: &Path| drop(link(&link(file, "next", None), "ours", STRANGER)), "a link to it")]
#[case::foreign_target(|file: &Path| chown(link(file, "theirs", None), STRANGER, None).unwrap(), "it belongs")]
#[case::pipe(replace_with_a_pipe, "it is not a regular file")]
fn a_file_that_another_user_may_have_written_is_skipped_with_a_warning(
    #[case] change: fn(&Path),
    #[case] why: &str,
    #[values(Place::Current, Place::Home, Place::Chosen)] place: Place,
) {
    check(&[place], change, Some(why));
}

#[rstest]
#[case::own_link(|file: &Path| drop(link(file, "ours", None)))]
#[case::own_group(|file: &Path| set_mode(file, 0o664))]
#[case::open_folder(|file: &Path| set_mode(file.parent().unwrap(), 0o1777))]
fn the_users_own_file_is_obeyed(#[case] change: fn(&Path)) {
    check(&[Place::Current], change, None);
}

#[rstest]
#[case(&[Place::Chosen], None)]
#[case(&[Place::Chosen, Place::Current], None)]
#[case(&[Place::Current], Some("it belongs to another user"))]
fn the_owner_of_a_folder_is_trusted_only_if_the_user_has_named_it(
    #[case] places: &[Place],
    #[case] why: Option<&str>,
) {
    check(places, give_away_with_its_folder, why);
}
