//! Pairs one group's receives with its messages, in order for each sender and tag, in logarithmic time.

use std::collections::BTreeMap;

use super::Envelope;
use super::topic::{Label, Topic};

/// A label, and the order of posting or arrival.
type Key = (Label, u64);

/// The receives and the messages that wait for each other. `R` identifies a receive.
pub struct Matching<R> {
    posted: BTreeMap<Key, R>,
    unmatched: BTreeMap<Key, Envelope>,
    /// The labels of `unmatched`, as receives of any tag see them. Kept only from the first such receive on,
    /// so that other programs do not pay for it.
    any_tag_index: Option<BTreeMap<Key, Label>>,
    arrival_count: u64,
}

#[inline]
fn find_oldest<V>(map: &BTreeMap<Key, V>, label: Label) -> Option<Key> {
    map.range((label, 0)..).next().map(|(&key, _)| key).filter(|key| key.0 == label)
}

fn list_index_entries((label, order): Key) -> impl Iterator<Item = (Key, Label)> {
    label.list_any_tag_labels().map(move |alias| ((alias, order), label))
}

impl<R> Matching<R> {
    pub fn new() -> Self {
        Self { posted: BTreeMap::new(), unmatched: BTreeMap::new(), any_tag_index: None, arrival_count: 0 }
    }

    #[inline]
    pub fn has_posted(&self) -> bool {
        !self.posted.is_empty()
    }

    #[inline]
    pub fn has_unmatched(&self) -> bool {
        !self.unmatched.is_empty()
    }

    /// Adds a receive for which [`Self::take_message`] has found nothing.
    #[inline]
    pub fn post(&mut self, key: Key, receive: R) {
        self.posted.insert(key, receive);
    }

    pub fn cancel(&mut self, key: Key) {
        self.posted.remove(&key);
    }

    /// Takes the oldest posted receive that matches a message with `label`.
    #[inline]
    pub fn take_receive(&mut self, label: Label) -> Option<R> {
        let any_tag = label.list_any_tag_labels().filter(|_| self.any_tag_index.is_some());
        let labels = label.list_receive_labels().into_iter().chain(any_tag);
        let keys = labels.filter_map(|label| find_oldest(&self.posted, label));
        keys.min_by_key(|key| key.1).and_then(|key| self.posted.remove(&key))
    }

    /// Adds a held message. `order` is the one that it was taken with, or `None` if it is new.
    pub fn add_message(&mut self, envelope: Envelope, order: Option<u64>) {
        self.arrival_count += 1;
        let key = (envelope.label, order.unwrap_or(self.arrival_count));
        self.unmatched.insert(key, envelope);
        self.any_tag_index.iter_mut().for_each(|index| index.extend(list_index_entries(key)));
    }

    /// Takes the oldest message that a receive with `label` matches. Also returns its order of arrival.
    #[inline]
    pub fn take_message(&mut self, label: Label) -> Option<(Envelope, u64)> {
        let key = if label.get_topic().number() == Topic::ANY_TAG.number() {
            let build_index = || self.unmatched.keys().copied().flat_map(list_index_entries).collect();
            let index = self.any_tag_index.get_or_insert_with(build_index);
            find_oldest(index, label).map(|alias| (index[&alias], alias.1))?
        } else if label.get_source().is_some() {
            find_oldest(&self.unmatched, label)?
        } else {
            let find_from = |first| self.unmatched.range((first, 0)..(label, 0)).next().map(|(&key, _)| key);
            let first = find_from(label.get_topic().label(Some(0)));
            std::iter::successors(first, |key| find_from(Label(key.0.0 + 1))).min_by_key(|key| key.1)?
        };
        if let Some(index) = &mut self.any_tag_index {
            list_index_entries(key).for_each(|(alias, _)| _ = index.remove(&alias));
        }
        self.unmatched.remove(&key).map(|envelope| (envelope, key.1))
    }

    /// Takes every message, once the group receives no more.
    pub fn take_all_messages(&mut self) -> impl Iterator<Item = Envelope> {
        std::mem::take(&mut self.unmatched).into_values()
    }
}
