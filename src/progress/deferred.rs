//! Defers freeing memory until the forked children that may read it have exited.

use std::ops::Range;

use crate::sys::fork;

type Release<T> = Box<dyn FnOnce(&T) + Send>;

/// Actions on a `T`, in order, each with the numbers of the children that it waits for.
pub struct DeferredReleases<T> {
    pending: Vec<(Range<u64>, Release<T>)>,
    /// The children that were alive when `pending` was last scanned.
    live_children: Vec<u64>,
}

impl<T> DeferredReleases<T> {
    pub const EMPTY: Self = Self { pending: Vec::new(), live_children: Vec::new() };

    /// Runs `release` once the forked `children` have exited.
    pub fn add(&mut self, owner: &T, children: Range<u64>, release: Release<T>) {
        self.scan(owner);
        if contains_any(&children, &self.live_children) {
            self.pending.push((children, release))
        } else {
            release(owner)
        }
    }

    pub fn run_due(&mut self, owner: &T) {
        if !self.pending.is_empty() {
            self.scan(owner);
        }
    }

    fn scan(&mut self, owner: &T) {
        let live_children = fork::list_live_children();
        if live_children != self.live_children {
            let due = self.pending.extract_if(.., |(children, _)| !contains_any(children, &live_children));
            due.for_each(|(_, release)| release(owner));
            self.live_children = live_children;
        }
    }
}

fn contains_any(children: &Range<u64>, live_children: &[u64]) -> bool {
    live_children.iter().any(|child| children.contains(child))
}
