//! The mappings of this process, as the kernel lists them.
//!
//! An answer is exact for memory that nobody maps or unmaps meanwhile, whatever happens next to it.
//! The parser is ours because `procfs-core`, for this file and a process's status alone, adds 86 KiB to a stripped
//! build, and has no `PROCMAP_QUERY`.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::LazyLock;

use super::cancel::Uncancelled;
use crate::{Error, Result, Status};

const MAPS: &str = "/proc/thread-self/maps";

/// Pages that the kernel treats alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Mapping {
    pub range: Range<usize>,
    pub readable: bool,
    pub writable: bool,
    /// No file is behind it, so only this process can replace its pages.
    pub anonymous: bool,
    pub shared: bool,
    /// A scan cannot tell the size of its pages.
    pub may_be_huge: bool,
}

/// The whole mappings that hold the bytes of `range`, in order. It is an error if any byte has none.
pub(crate) fn covering(range: Range<usize>) -> Result<Vec<Mapping>> {
    let unreadable = |cause| Error::os(format!("cannot read {MAPS}"), cause);
    let _uncancelled = Uncancelled::begin();
    let file = File::open(MAPS).map_err(unreadable)?;
    let mappings = query(&file, range.clone()).or_else(|_| scan(&file, range.clone())).map_err(unreadable)?;
    match mappings.last().map_or(range.start, |last| last.range.end) {
        hole if hole < range.end => {
            Err(Error::new(Status::InvalidAddress, format!("no memory is mapped at {hole:#x}")))
        }
        _ => Ok(mappings),
    }
}

/// Whether the kernel finds a mapping by its address, so that a look at one takes no scan.
pub(crate) fn has_query() -> bool {
    static HAS_QUERY: LazyLock<bool> =
        LazyLock::new(|| File::open(MAPS).is_ok_and(|file| query(&file, 0..1).is_ok()));
    *HAS_QUERY
}

/// Whether all of `range` is writable, if a kernel that has no query shows that in a few calls. A scan takes as long as the
/// list is.
pub(crate) fn is_plainly_writable(range: &Range<usize>) -> bool {
    !has_query() && !range.is_empty() && probe_writable(range)
}

/// It may say no of writable pages that lie in several mappings.
fn probe_writable(range: &Range<usize>) -> bool {
    let page = rustix::param::page_size();
    let (first, last) = (range.start / page * page, (range.end - 1) / page * page);
    // SAFETY: the first call changes nothing. Nor does the second, which cannot grow the mapping over a page that is
    // there, and answers `EFAULT` if the pages before that are not all of one mapping. The third adds 0 atomically.
    unsafe {
        let is_one_mapping = || {
            libc::mremap(first as _, last - first, last - first + page, 0) == libc::MAP_FAILED
                && io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM)
        };
        let is_writable = |word: usize| {
            let (nobody, add_0) = (0_u32, libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0));
            let wake = libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG;
            libc::syscall(libc::SYS_futex, &raw const nobody, wake, 0_usize, 0_usize, word & !3, add_0) >= 0
        };
        libc::msync(first as _, last - first + page, libc::MS_ASYNC) == 0
            && (first == last || is_one_mapping())
            && is_writable(range.start)
            && is_writable(range.end - 1)
    }
}

/// The mappings of the files whose paths start with one of `paths`.
pub(crate) fn of_files(paths: &[&str]) -> io::Result<Vec<Range<usize>>> {
    if paths.is_empty() {
        return Ok(Vec::new());
    }
    let maps = std::fs::read(MAPS)?;
    let is_wanted =
        |line: &&str| line.find('/').is_some_and(|at| paths.iter().any(|path| line[at..].starts_with(path)));
    Ok(String::from_utf8_lossy(&maps)
        .lines()
        .filter(is_wanted)
        .filter_map(parse)
        .map(|it| it.range)
        .collect())
}

/// The path of the file that is mapped at `address`.
pub(crate) fn file_at(address: usize) -> Option<PathBuf> {
    let _uncancelled = Uncancelled::begin();
    let maps = std::fs::read_to_string(MAPS).ok()?;
    let line = maps.lines().find(|line| parse(line).is_some_and(|it| it.range.contains(&address)))?;
    Some(line[line.find('/')?..].into())
}

/// Asks for each mapping by address, up to the first hole. Linux has this from 6.11.
fn query(maps: &File, mut range: Range<usize>) -> io::Result<Vec<Mapping>> {
    const PROCMAP_QUERY: u32 = 0xc068_6611;
    #[derive(Default)]
    #[repr(C)]
    struct Query {
        size: u64,
        query_flags: u64,
        address: u64,
        start: u64,
        end: u64,
        flags: u64,
        page_size: u64,
        offset: u64,
        inode: u64,
        device: u64,
        names: [u64; 3],
    }

    let mut mappings = Vec::new();
    while !range.is_empty() {
        let mut query =
            Query { size: size_of::<Query>() as u64, address: range.start as u64, ..Query::default() };
        // SAFETY: `Query` is the kernel's `struct procmap_query`, and names no further buffers.
        if unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY as _, &raw mut query) } != 0 {
            let cause = io::Error::last_os_error();
            return if cause.kind() == io::ErrorKind::NotFound { Ok(mappings) } else { Err(cause) };
        }
        range.start = query.end as usize;
        mappings.push(Mapping {
            range: query.start as usize..query.end as usize,
            readable: query.flags & 1 != 0,
            writable: query.flags & 2 != 0,
            may_be_huge: query.page_size > rustix::param::page_size() as u64,
            shared: query.flags & 8 != 0,
            anonymous: query.inode == 0 && query.device == 0,
        });
    }
    Ok(mappings)
}

/// Reads the list from its start, up to the first hole in `range`.
fn scan(maps: &File, mut range: Range<usize>) -> io::Result<Vec<Mapping>> {
    let mut mappings = Vec::new();
    for line in BufReader::new(maps).split(b'\n') {
        let mapping = parse(&String::from_utf8_lossy(&line?)).ok_or(io::ErrorKind::InvalidData)?;
        if range.is_empty() || mapping.range.start > range.start {
            break;
        }
        if mapping.range.end > range.start {
            range.start = mapping.range.end;
            mappings.push(mapping);
        }
    }
    Ok(mappings)
}

fn parse(line: &str) -> Option<Mapping> {
    let mut fields = line.split(' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let (rights, device, inode) = (fields.next()?, fields.nth(1)?, fields.next()?);
    Some(Mapping {
        range: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
        readable: rights.contains('r'),
        writable: rights.contains('w'),
        may_be_huge: true,
        shared: rights.contains('s'),
        anonymous: device == "00:00" && inode == "0",
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_probe_for_old_kernels_takes_no_range_with_a_lesser_page_for_writable() {
        let page = rustix::param::page_size();
        for (lesser, protection) in (0..4).flat_map(|at| [(at, libc::PROT_READ), (at, libc::PROT_NONE)]) {
            let mapping = crate::sys::memfd::Mapping::anonymous(4 * page).unwrap();
            let range = mapping.span().address() + 5..mapping.span().end() - 5;
            assert!(probe_writable(&range));
            // SAFETY: the page is the mapping's, which nothing borrows.
            unsafe { libc::mprotect(mapping.span().as_ptr().add(lesser * page).cast(), page, protection) };
            assert!(!probe_writable(&range), "page {lesser}");
        }
        assert!(!probe_writable(&(page..2 * page)));
    }

    #[test]
    fn the_scan_for_old_kernels_tells_code_from_stack_and_from_nothing() {
        let local = 0_u8;
        let kind = |address: usize| {
            let found = scan(&File::open(MAPS).unwrap(), address..address + 1).unwrap();
            assert!(found.iter().all(|mapping| mapping.range.contains(&address)));
            found.iter().map(|found| (found.readable, found.writable, found.anonymous)).collect::<Vec<_>>()
        };
        assert_eq!(kind(&raw const local as usize), [(true, true, true)]);
        assert_eq!(kind(parse as fn(_) -> _ as usize), [(true, false, false)]);
        assert_eq!(kind(8), []);
    }
}
