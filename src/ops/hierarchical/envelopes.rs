//! The v and w forms in which only the two ends of a block know its length.
//!
//! The equal form moves an envelope for each block. Blocks that are too long for one then travel directly.

use smallvec::SmallVec;

use crate::buffer::Buffer;
use crate::ops::{Builder, Flow, Partition, Plan, Prologue, Shape};
use crate::schedule::{ENVELOPE_BYTES, Envelopes, fits_envelope, pack_envelope};
use crate::topology::{add_modulo, subtract_modulo};
use crate::transport::CellIndex;

/// Runs `build`, the builder of an equal form, for that form or for its v or w form.
pub fn build_with_any_counts(builder: &mut Builder, build: fn(&mut Builder)) {
    let plan @ &Plan { shape, rank, size, root, .. } = builder.plan;
    if !shape.has_counts() {
        return build(builder);
    }
    // A side has a block for every rank, or one for the root, or none.
    let list_peers = |has_all_blocks: bool, is_used_by_leaf: bool| match plan.is_non_root() {
        true => root..root + usize::from(is_used_by_leaf),
        false if has_all_blocks => 0..size,
        false => rank..rank + 1,
    };
    let (receivers, senders) =
        (list_peers(shape.scatters, shape.gathers), list_peers(shape.gathers, shape.scatters));
    let [sent, received] =
        [&receivers, &senders].map(|peers| builder.schedule.arena.allocate(peers.len() * ENVELOPE_BYTES));
    for (index, receiver) in receivers.clone().enumerate() {
        pack_envelope(sent.part(index * ENVELOPE_BYTES, ENVELOPE_BYTES), plan.get_send_block(receiver));
    }
    let equal_plan = Plan {
        shape: Shape { partition: Partition::Equal, ..shape },
        role: plan.role.clone(),
        send: Buffer::whole(sent),
        receive: Buffer::whole(received),
        element: 1,
        block: ENVELOPE_BYTES,
        in_place: false,
        ..*plan
    };
    let Builder { tuning, group, slot_capacity, .. } = *builder;
    let schedule = &mut *builder.schedule;
    let equal_builder = &mut Builder {
        schedule,
        prologue: Prologue::None,
        plan: &equal_plan,
        tuning,
        group,
        slot_capacity,
        cell_count: 0,
    };
    build(equal_builder);
    let first_cell = equal_builder.cell_count;

    // A receiver polls the cell of a long block only once it knows that its sender has published one.
    builder.schedule.start_round();
    builder.schedule.unpack(Envelopes {
        bytes: received,
        first_sender: senders.start,
        blocks: plan.receive,
        element: plan.element,
    });
    let get_cell = |sender, receiver| {
        CellIndex::Table(
            first_cell + if shape.scatters { subtract_modulo(sender, receiver, size) - 1 } else { 0 },
        )
    };
    let is_long = |blocks: &Buffer, peer| !fits_envelope(blocks.get_block(peer, plan.element).len());
    let long_receivers = (1..size)
        .map(|distance| subtract_modulo(rank, distance, size))
        .filter(|peer| receivers.contains(peer) && is_long(&plan.send, *peer));
    let (stream_count, mut sends) = (long_receivers.clone().count(), SmallVec::<_, 8>::new());
    builder.schedule.start_round();
    for peer in long_receivers {
        builder.schedule.listed_partners.push(peer);
        sends.push(builder.send_to(
            peer,
            get_cell(rank, peer),
            plan.get_send_block(peer),
            Flow::Personalized,
            stream_count,
        ));
    }
    for peer in (1..size)
        .map(|distance| add_modulo(rank, distance, size))
        .filter(|peer| senders.contains(peer) && is_long(&plan.receive, *peer))
    {
        // In place, an alltoall receives each block as it is sent. Its peers come in the reverse order.
        builder
            .schedule
            .pipeline_with(sends.pop().filter(|_| plan.in_place).unwrap_or(0..0))
            .listed_partners
            .push(peer);
        builder.receive_from(peer, get_cell(peer, rank), plan.get_receive_block(peer));
    }
    if !plan.is_non_root() && !plan.in_place {
        builder.schedule.copy(plan.get_receive_block(rank), plan.get_send_block(rank));
    }
    builder.schedule.policy = tuning.select_rounds_policy(builder.schedule.count_cells(), slot_capacity);
}
