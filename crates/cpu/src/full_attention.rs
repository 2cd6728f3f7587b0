//! Divides an encoder's attention among the threads.

use shohin_backend::FullAttention;

use crate::buffer::Buffer;
use crate::isa::Tier;
use crate::kernels::attend_fully::{AttendFully, Scratch};
use crate::pool::Pool;

/// The queries in a unit of work. They share the gathering of each block of keys, so more are better while every thread
/// has work.
const UNIT_QUERIES: [usize; 2] = [256, 64];

pub fn attend(tier: Tier, pool: &mut Pool, attention: &FullAttention<'_, Buffer>, out: &mut Buffer) {
    let heads = attention.queries.width() / attention.head_size;
    let unit_queries = UNIT_QUERIES[usize::from(2 * pool.threads() > heads * attention.segments.len())];
    let mut runs = Vec::new();
    for segment in attention.segments {
        let starts = segment.queries.clone().step_by(unit_queries);
        runs.extend(
            starts.map(|start| [start..segment.queries.end.min(start + unit_queries), segment.keys.clone()]),
        );
    }
    let out = out.share(attention.queries.rows());
    pool.split(runs.len() * heads, 1, |units| {
        let mut scratch = Scratch::new(attention.head_size);
        for unit in units {
            let rows = runs[unit / heads].clone();
            // SAFETY: the pool gives each head of each run of queries to one thread.
            tier.run(unsafe { AttendFully::new(attention, unit % heads, rows, &mut scratch, out) });
        }
    });
}
