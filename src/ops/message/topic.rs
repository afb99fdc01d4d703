//! What messages are matched by.

use crate::reduce::DataType;

const ANY_SOURCE: u16 = u16::MAX;

/// What a message is matched by: a user's tag, or the library's own traffic, which no tag matches.
/// It also carries the element type, which is checked after matching.
#[derive(Clone, Copy, Debug)]
pub struct Topic {
    number: u64,
    element_code: u64,
}

impl Topic {
    /// For forming a group among its members alone.
    pub const NEW_GROUP: Self = Self::new(1 << 32);
    /// For receives: matches every user's tag.
    pub const ANY_TAG: Self = Self::new(2 << 32);

    #[inline(always)]
    const fn new(number: u64) -> Self {
        Self { number, element_code: DataType::U8.code() }
    }

    /// The topic of a user's tag.
    #[inline]
    pub fn from_tag(tag: u32) -> Self {
        Self::new(tag.into())
    }

    /// For confirming the members of the embedded group with this identifier: its first member and a count.
    pub fn from_embedded_group(id: u64) -> Self {
        Self::new(1 << 46 | (id >> 48 & 0x3ff) << 35 | id & ((1 << 35) - 1))
    }

    /// The topic of one tile of one matrix, if they fit its bits.
    pub fn from_tile(matrix: usize, row: usize, column: usize) -> Option<Self> {
        let fits = matrix < 1 << 7 && row < 1 << 20 && column < 1 << 20;
        fits.then_some(Self::new((1 << 47 | matrix << 40 | row << 20 | column) as u64))
    }

    /// The same topic for elements of type `element`, in place of bytes.
    #[inline(always)]
    pub fn with_element(self, element: DataType) -> Self {
        Self { element_code: element.code(), ..self }
    }

    #[inline(always)]
    pub(super) fn element_code(self) -> u64 {
        self.element_code
    }

    /// The user's tag, if the topic is one.
    #[inline(always)]
    pub fn tag(self) -> Option<u32> {
        self.number.try_into().ok()
    }

    /// A user's tag, or a larger number.
    pub fn number(self) -> u64 {
        self.number
    }

    /// The label of a message from `source`, or of a receive from `source` or from any rank.
    #[inline]
    pub fn label(self, source: Option<usize>) -> Label {
        Label(self.number << 16 | source.map_or(ANY_SOURCE, |source| source as u16) as u64)
    }
}

impl std::fmt::Display for Topic {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let field = |shift: u32, bits: u32| self.number >> shift & ((1 << bits) - 1);
        match field(47, 1) {
            0 => write!(out, "tag {}", self.number),
            _ => write!(out, "tile ({}, {}) of matrix {}", field(20, 20), field(0, 20), field(40, 7)),
        }
    }
}

/// A topic's number and a source rank, as an envelope carries them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Label(pub u64);

impl Label {
    #[inline]
    pub fn get_topic(self) -> Topic {
        Topic::new(self.0 >> 16)
    }

    #[inline]
    pub fn get_source(self) -> Option<usize> {
        (self.0 as u16 != ANY_SOURCE).then_some(usize::from(self.0 as u16))
    }

    /// The labels of the receives that match a message with this label by its own topic.
    #[inline]
    pub fn list_receive_labels(self) -> [Self; 2] {
        [self, self.get_topic().label(None)]
    }

    /// The labels of the receives of any tag that match it.
    pub fn list_any_tag_labels(self) -> impl Iterator<Item = Self> {
        let labels = Topic::ANY_TAG.label(self.get_source()).list_receive_labels();
        labels.into_iter().filter(move |_| self.get_topic().tag().is_some())
    }
}
