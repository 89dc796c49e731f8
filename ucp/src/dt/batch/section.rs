//! The part of a batch that lies between one region and one key, and the copies that this core makes for it.
//!
//! Each of its runs has from one byte to [`LONGEST_RUN`], and lies inside both.
#![allow(unsafe_code)]

use std::ops::Range;

use ucs::mem::{Copier, Span, copier_for, copy};
use ucs::{Error, Result, Status};
use uct::Direction;
use uct::cuda::Import;
use uct::device::CopyKind;

use super::survey::{LIMIT, Survey};
use super::{Batch, Segment, local_right, remote_right};
use crate::dt::Window;
use crate::mem::{Region, RemoteKey};

/// Longer segments are cut, so that two cores or several rails can share them.
pub(crate) const LONGEST_RUN: usize = 1 << 20;

pub(crate) struct Section {
    pub region: Region,
    pub key: RemoteKey,
    segments: Vec<Segment>,
    /// The runs, unless the segments will do as they are.
    joined: Option<Vec<Segment>>,
    bytes: usize,
    /// The length of every run, if that is known to be the same.
    run_len: Option<usize>,
}

impl Section {
    pub(super) fn new(region: &Region, key: &RemoteKey, segments: Vec<Segment>) -> Result<Self> {
        let lens = (region.len().min(LIMIT - 1), key.len().min(LIMIT - 1));
        let Survey { is_inside, is_joinable, len_bits, bytes } = Survey::of(&segments, lens);
        if !is_inside {
            return Err(name_bad_segment(&segments, lens));
        }
        check_count(segments.len())?;
        let joined = (is_joinable || len_bits > LONGEST_RUN).then(|| join(&segments)).transpose()?;
        let run_len = (joined.is_none() && bytes == len_bits * segments.len()).then_some(len_bits);
        Ok(Self { region: region.clone(), key: key.clone(), segments, joined, bytes, run_len })
    }

    pub(super) fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// Its segments, with neighbours joined and long ones cut.
    pub fn runs(&self) -> &[Segment] {
        self.joined.as_ref().unwrap_or(&self.segments)
    }

    pub fn byte_len(&self) -> usize {
        self.bytes
    }

    /// The first of `runs` that reach `bytes` together, or else all of them, and the bytes that they have.
    pub fn take(&self, runs: Range<usize>, bytes: usize) -> (Range<usize>, usize) {
        if let Some(len) = self.run_len {
            let count = runs.len().min(bytes.div_ceil(len));
            return (runs.start..runs.start + count, count * len);
        }
        let (mut end, mut taken) = (runs.start, 0);
        while end < runs.end && taken < bytes {
            (end, taken) = (end + 1, taken + self.runs()[end].len);
        }
        (runs.start..end, taken)
    }

    /// The local bytes of each of `runs`, and their address in the peer.
    pub(in crate::dt) fn pairs(&self, runs: Range<usize>) -> impl Iterator<Item = (Span, u64)> {
        let (ours, theirs) = (self.region.span().as_ptr(), self.key.address());
        self.runs()[runs]
            .iter()
            .map(move |it| (Span::new(ours.wrapping_add(it.local), it.len), theirs + it.remote as u64))
    }

    /// Copies `runs` to or from the peer's region where that is mapped here.
    ///
    /// # Errors
    /// `InvalidAddress` if it is not, or a right is lacking; `Unsupported` if the CPU cannot touch the local region.
    pub fn copy_mapped(&self, runs: Range<usize>, direction: Direction) -> Result<(), Status> {
        let (memory, local, remote) = (self.region.memory(), local_right(direction), remote_right(direction));
        let ours = Window::whole(memory, local)?.start(memory.span.len(), local);
        let theirs = Window::remote(&self.key, 0, self.key.len(), remote)?.start(self.key.len(), remote);
        let (runs, copy) = (&self.runs()[runs], self.run_len.map_or(copy as Copier, copier_for));
        // SAFETY: each run lies inside both windows, which have the rights for it and are different mappings.
        unsafe {
            match direction {
                Direction::Put => {
                    runs.iter().for_each(|it| copy(ours.add(it.local), theirs.add(it.remote), it.len))
                }
                Direction::Get => {
                    runs.iter().for_each(|it| copy(theirs.add(it.remote), ours.add(it.local), it.len))
                }
            }
        }
        if direction == Direction::Put || self.key.0.was_in_time() {
            Ok(())
        } else {
            Err(Status::InvalidAddress)
        }
    }

    /// The same by the GPU of the local region, with all of the peer's in `import`. It waits for the copies.
    pub fn copy_by_ipc(
        &self,
        runs: Range<usize>,
        direction: Direction,
        import: &Import,
    ) -> Result<(), Status> {
        let device =
            self.region.memory().device.as_ref().and_then(|it| it.memory()).ok_or(Status::InvalidParam)?;
        let pair = |run: &Segment| {
            let (ours, theirs) =
                (self.region.span().slice(run.local, run.len), import.span().slice(run.remote, run.len));
            if direction == Direction::Put { (theirs, ours) } else { (ours, theirs) }
        };
        let pairs = Vec::from_iter(self.runs()[runs].iter().map(pair));
        // SAFETY: the region and the import are borrowed until the copies have ended.
        unsafe { device.start_copy(CopyKind::BetweenDevices, &pairs) }?.wait()
    }
}

fn check_count(count: usize) -> Result<()> {
    if count > Batch::MAX_LEN {
        let message = format!("a list takes up to {} segments, or as many MiB; split it", Batch::MAX_LEN);
        return Err(Error::new(Status::ExceedsLimit, message));
    }
    Ok(())
}

fn join(segments: &[Segment]) -> Result<Vec<Segment>> {
    let most = segments.iter().fold(0_usize, |count, it| count.saturating_add(it.len.div_ceil(LONGEST_RUN)));
    check_count(most)?;
    let mut runs = Vec::<Segment>::new();
    runs.try_reserve_exact(most).map_err(|_| Status::NoMemory)?;
    for &Segment { local, remote, len } in segments {
        for at in (0..len).step_by(LONGEST_RUN) {
            let run = Segment { local: local + at, remote: remote + at, len: LONGEST_RUN.min(len - at) };
            match runs.last_mut() {
                Some(last)
                    if (last.local + last.len, last.remote + last.len) == (run.local, run.remote)
                        && last.len + run.len <= LONGEST_RUN =>
                {
                    last.len += run.len;
                }
                _ => runs.push(run),
            }
        }
    }
    Ok(runs)
}

#[cold]
fn name_bad_segment(segments: &[Segment], (local_len, remote_len): (usize, usize)) -> Error {
    let sides = segments.iter().enumerate().flat_map(|(index, it)| {
        [(index, it.len, "local", it.local, local_len), (index, it.len, "remote", it.remote, remote_len)]
    });
    let mut bad = sides.filter(|&(_, len, _, offset, end)| offset > end || len > end - offset);
    let (index, len, side, offset, end) = bad.next().expect("a segment that the survey has found");
    let message = format!(
        "segment {index} of the batch has {len} bytes at {side} offset {offset}, but the {side} region ends at {end}"
    );
    Error::new(Status::OutOfRange, message)
}
