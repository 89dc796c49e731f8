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
}

/// The whole mappings that hold the bytes of `range`, in order. It is an error if any byte has none.
pub(crate) fn covering(range: Range<usize>) -> Result<Vec<Mapping>> {
    let unreadable = |cause| Error::os(format!("cannot read {MAPS}"), cause);
    let file = File::open(MAPS).map_err(unreadable)?;
    let mappings = query(&file, range.clone()).or_else(|_| scan(&file, range.clone())).map_err(unreadable)?;
    match mappings.last().map_or(range.start, |last| last.range.end) {
        hole if hole < range.end => {
            Err(Error::new(Status::InvalidAddress, format!("no memory is mapped at {hole:#x}")))
        }
        _ => Ok(mappings),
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
        anonymous: device == "00:00" && inode == "0",
    })
}

#[cfg(test)]
mod tests {
    use super::*;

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
