//! Lists of ranges that one put or get moves between regions of this process and of a peer.
//!
//! A list is checked when its batch is made, and never changes. So whatever moves its bytes can trust it.

mod section;
mod survey;

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
pub(crate) use section::{LONGEST_RUN, Section};
use ucs::mem::Access;
use ucs::{Error, Result, Status};
use uct::Direction;

use crate::mem::{Region, RemoteKey};

/// One entry of a [`Batch`]: `len` bytes at an offset in the local region, and as many at one in the peer's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Segment {
    /// The offset in the local region.
    pub local: usize,
    /// The offset in what the key names.
    pub remote: usize,
    /// How many bytes.
    pub len: usize,
}

/// A checked list of [`Segment`]s, for [`put_batch`](crate::Endpoint::put_batch) and
/// [`get_batch`](crate::Endpoint::get_batch). It can be used any number of times, and clones share its lists.
///
/// Its segments move in no known order, so those that write the same bytes leave a mixture there.
#[derive(Clone, Default)]
pub struct Batch {
    sections: Arc<[Arc<Section>]>,
    notification: Option<Arc<(u64, Bytes)>>,
}

impl Batch {
    /// The most segments of one list. One that is longer than 1 MiB counts once for each.
    pub const MAX_LEN: usize = 1 << 26;

    /// Checks `segments` against `region` and `key`, and joins neighbours.
    ///
    /// # Errors
    /// `OutOfRange`, which names the first segment that runs past an end; `ExceedsLimit` past [`MAX_LEN`](Self::MAX_LEN).
    pub fn new(region: &Region, key: &RemoteKey, segments: impl Into<Vec<Segment>>) -> Result<Self> {
        Ok(Self { sections: [Section::new(region, key, segments.into())?.into()].into(), notification: None })
    }

    /// The segments of each of `batches` in turn, whatever their regions and keys, with the last one's notification.
    pub fn join(batches: impl IntoIterator<Item = Self>) -> Self {
        let (mut sections, mut notification) = (Vec::new(), None);
        for batch in batches {
            sections.extend_from_slice(&batch.sections);
            notification = batch.notification.or(notification);
        }
        Self { sections: sections.into(), notification }
    }

    /// Its segments at `indices`, with no notification. A list of all pages can so be prepared once.
    ///
    /// # Errors
    /// `OutOfRange`, which names the first index that it has no segment for; `ExceedsLimit` as for [`new`](Self::new).
    pub fn select(&self, indices: impl IntoIterator<Item = usize>) -> Result<Self> {
        let ends = self.sections.iter().scan(0, |end, section| {
            *end += section.segments().len();
            Some(*end)
        });
        let (ends, mut chosen) = (Vec::from_iter(ends), vec![Vec::new(); self.sections.len()]);
        for (position, index) in indices.into_iter().enumerate() {
            let home = ends.partition_point(|&end| end <= index);
            let Some(segments) = self.sections.get(home).map(|section| section.segments()) else {
                let len = self.len();
                let message =
                    format!("index {position} of the selection is {index}, in a batch of {len} segments");
                return Err(Error::new(Status::OutOfRange, message));
            };
            chosen[home].push(segments[index + segments.len() - ends[home]]);
        }
        let chosen = self.sections.iter().zip(chosen).filter(|(_, segments)| !segments.is_empty());
        let sections = chosen.map(|(it, segments)| Section::new(&it.region, &it.key, segments).map(Arc::new));
        Ok(Self { sections: sections.collect::<Result<_>>()?, notification: None })
    }

    /// How many segments it was given.
    pub fn len(&self) -> usize {
        self.sections.iter().map(|section| section.segments().len()).sum()
    }

    /// Whether it has no segments.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes in all of them.
    pub fn byte_len(&self) -> usize {
        self.sections.iter().fold(0, |len, section| len.saturating_add(section.byte_len()))
    }

    pub(crate) fn sections(&self) -> &[Arc<Section>] {
        &self.sections
    }

    /// The tagged message that follows its bytes.
    pub(crate) fn notification(&self) -> Option<&(u64, Bytes)> {
        self.notification.as_deref()
    }

    pub(crate) fn set_notification(&mut self, tag: u64, message: Bytes) {
        self.notification = Some(Arc::new((tag, message)));
    }

    /// Refuses a direction that one of its regions or keys has no right to.
    pub(crate) fn check_rights(&self, direction: Direction) -> Result<()> {
        let (local, remote) = (local_right(direction), remote_right(direction));
        for Section { region, key, .. } in self.sections.iter().map(|it| &**it) {
            let message = match (direction, region.access().contains(local), key.access().contains(remote)) {
                (_, true, true) => continue,
                (Direction::Put, false, _) => {
                    "the batch's own region was mapped without the right to read it"
                }
                (_, false, _) => "the batch's own region was mapped without the right to write it",
                (Direction::Put, ..) => "the batch's key gives no right to write the peer's memory",
                _ => "the batch's key gives no right to read the peer's memory",
            };
            return Err(Error::new(Status::InvalidAddress, message));
        }
        Ok(())
    }
}

/// What the side that moves bytes in `direction` needs over its own memory.
pub(crate) fn local_right(direction: Direction) -> Access {
    if direction == Direction::Put { Access::LOCAL_READ } else { Access::LOCAL_WRITE }
}

/// And what over its peer's.
pub(crate) fn remote_right(direction: Direction) -> Access {
    if direction == Direction::Put { Access::REMOTE_WRITE } else { Access::REMOTE_READ }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({} bytes in {} segments)", self.byte_len(), self.len())
    }
}
