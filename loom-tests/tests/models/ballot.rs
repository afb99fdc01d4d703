//! Agreement on the winner of a trial.

use loom_tests::BufferKind::Private;
use loom_tests::TWO_RANKS;
use shmcoll::Collective;
use shmcoll::internals::ballot::{Ballot, Verdict};
use shmcoll::internals::layout::control;
use shmcoll::raw::Call;

use crate::calls::call;

/// Rank 0 alone would find the first choice faster. With the times of rank 1, the second is.
#[test]
fn ranks_get_one_verdict_whichever_reports_it_rests_on() {
    TWO_RANKS.check(|rank| {
        let ballot = Ballot::new(rank.group_info.members[0].control_offset + control::TRIALS);
        ballot.report(&rank.memory, 0, [[40, 80], [400, 40]][rank.id]);
        let compare =
            |[first, second]: [u64; 2]| if first < second { Verdict::First } else { Verdict::Second };
        let verdict = ballot.decide(&rank.memory, 0, compare) as u64;
        let (own, all) = (rank.data(Private, &[verdict]), rank.alloc_zeroed(Private, 2));
        rank.run(&Call { send: own.whole(), receive: all.whole(), ..call(Collective::Allgather) });
        rank.expect(all, &[verdict; 2]);
    });
}
