//! Guards against a system that kills a long command buffer and does not say so.
//!
//! macOS has killed buffers after a few hundred milliseconds, and wgpu does not read a Metal buffer's status. The next
//! readback would then pass old memory off as a result, and wrong KV would be cached. So launches are cut into **pieces**
//! that each take a fraction of that time, and each piece ends by adding the submission's serial number to a counter. The
//! number is uploaded last and the counter is read back last, so a lost upload or readback shows too.

use std::time::Duration;

use shohin_backend::{Error, Result};

use crate::Kernel;
use crate::device::{Id, Launch};
use crate::kernels::span;

/// A piece should take no longer than this.
const PIECE_TIME: Duration = Duration::from_millis(50);
/// The bounds on a piece's [work](estimated_work). The first pieces suit the slowest GPUs.
const LEAST_WORK: u64 = 1 << 28;
const FIRST_WORK: u64 = 1 << 32;
/// Where a product's parameters have the number of spans in a row.
const SPANS_PARAM: usize = 16;

pub struct Watchdog {
    pub counter: Id,
    /// The work at which a piece ends. It is a power of two, so that it seldom changes and steps can be replayed.
    piece_work: u64,
    serial: u32,
    expected: u32,
    /// The work of the submission under way.
    work: u64,
}

impl Watchdog {
    /// `counter` is a buffer that starts with a zero.
    pub fn new(counter: Id) -> Self {
        Self { counter, piece_work: FIRST_WORK, serial: 0, expected: 0, work: 0 }
    }

    /// The serial number of a new submission, which is never 0.
    pub fn next_serial(&mut self) -> u32 {
        self.serial = self.serial % u32::from(u16::MAX) + 1;
        self.serial
    }

    /// `launches`, with `count` after each piece.
    pub fn cut(&mut self, launches: &[Launch], count: Launch) -> Vec<Launch> {
        let mut cut = Vec::with_capacity(launches.len() + 1);
        let mut in_piece = 0;
        for launch in launches {
            let work = estimated_work(launch);
            if in_piece > 0 && in_piece + work > self.piece_work {
                cut.push(count);
                in_piece = 0;
            }
            cut.push(*launch);
            in_piece += work;
        }
        cut.push(count);
        self.work = launches.iter().map(estimated_work).sum();
        let pieces = (cut.len() - launches.len()) as u32;
        self.expected = self.expected.wrapping_add(self.serial.wrapping_mul(pieces));
        cut
    }

    /// Checks the counter after a submission that took `time`, and sizes later pieces by that.
    pub fn check(&mut self, counter: u32, time: Duration) -> Result<()> {
        if counter != self.expected {
            return Err(Error::Lost("the system dropped some of its work without reporting it".to_owned()));
        }
        // A short submission's time is mostly that of its round trip.
        if self.work >= self.piece_work / 2 {
            let in_time = self.work as f64 * PIECE_TIME.div_duration_f64(time.max(Duration::from_micros(1)));
            let fitting = 1 << (in_time as u64).clamp(LEAST_WORK, 8 * self.piece_work).ilog2();
            // A size that is at most twice too cautious is kept.
            if !(self.piece_work..=2 * self.piece_work).contains(&fitting) {
                self.piece_work = fitting;
            }
        }
        Ok(())
    }
}

/// A launch's rough cost, in int8 multiply-adds.
fn estimated_work(launch: &Launch) -> u64 {
    use Kernel::*;
    let columns = |layout| u64::from(launch.params[SPANS_PARAM]) * span(layout) as u64;
    let per_workgroup = match launch.kernel {
        // Reading a weight takes about as long as multiplying it by eight tokens.
        FewRows(layout, _) | FewFloatRows(layout, _) => 16 * 8 * columns(layout),
        ManyRows(layout) | ManyFloatRows(layout) | TensorRows(layout) => 128 * 32 * columns(layout),
        Attend => 2 << 20,
        Delta(_) => 16 << 20,
        _ => 64 << 10,
    };
    launch.groups.into_iter().map(u64::from).product::<u64>() * per_workgroup
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::device::{BINDINGS, Device, PARAMS, Region};
    use crate::dry_run::device_info;
    use crate::queue::{SharedQueue, TABLE};

    /// What a device loses from its third submission.
    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Loss {
        Nothing,
        Piece(usize),
        Upload,
        Readback,
    }

    /// Runs only the kernel that counts.
    struct Unreliable {
        loss: Loss,
        submissions: usize,
        buffers: HashMap<Id, Vec<u32>>,
        last_readback: Vec<Vec<u32>>,
    }

    impl Unreliable {
        fn loses(&self, loss: Loss) -> bool {
            self.submissions == 2 && self.loss == loss
        }
    }

    impl Device for Unreliable {
        fn allocate(&mut self, id: Id, words: usize) -> Result<()> {
            self.buffers.insert(id, vec![0; words]);
            Ok(())
        }

        fn free(&mut self, _: Id) {}

        fn upload(&mut self, id: Id, first: usize, words: &[u32]) -> Result<()> {
            if !self.loses(Loss::Upload) {
                self.buffers.get_mut(&id).unwrap()[first..][..words.len()].copy_from_slice(words);
            }
            Ok(())
        }

        fn compile(&mut self, _: &[Kernel]) -> Result<()> {
            Ok(())
        }

        fn submit(&mut self, launches: &[Launch], _: bool, wanted: &[Region]) -> Result<Vec<Vec<u32>>> {
            for (piece, count) in launches.iter().filter(|launch| launch.kernel == Kernel::Count).enumerate()
            {
                if !self.loses(Loss::Piece(piece)) {
                    let serial = self.buffers[&TABLE][count.params[0] as usize];
                    self.buffers.get_mut(&count.bindings[1]).unwrap()[0] += serial;
                }
            }
            if !self.loses(Loss::Readback) {
                self.last_readback =
                    wanted.iter().map(|(id, words)| self.buffers[id][words.clone()].to_vec()).collect();
            }
            self.submissions += 1;
            Ok(self.last_readback.clone())
        }

        fn plans_made(&self) -> usize {
            0
        }

        fn free_bytes(&self) -> Option<usize> {
            None
        }
    }

    #[test]
    fn a_lost_piece_upload_or_readback_loses_the_device_and_gives_no_result() {
        for loss in
            [Loss::Nothing, Loss::Piece(0), Loss::Piece(1), Loss::Piece(2), Loss::Upload, Loss::Readback]
        {
            let device =
                Unreliable { loss, submissions: 0, buffers: HashMap::new(), last_readback: Vec::new() };
            let info = crate::device::DeviceInfo { reports_lost_work: false, ..device_info(1 << 20) };
            let queue = SharedQueue::new(Box::new(device), &info).unwrap();
            let step = |_| {
                let mut queue = queue.lock();
                // Each is too much for one piece.
                (0..3).for_each(|_| queue.launch(Kernel::Attend, [1 << 12, 1 << 12, 1], &[], &[]));
                let readback = queue.request_readback((TABLE, 0..1));
                let outcome = queue.flush();
                assert_eq!(outcome.is_ok(), readback.get().is_some());
                outcome.is_ok()
            };
            let is_whole = loss == Loss::Nothing;
            assert_eq!([0, 1, 2, 3].map(step), [true, true, is_whole, is_whole], "{loss:?}");
        }
    }

    #[test]
    fn pieces_settle_at_a_size_that_suits_the_speed_of_the_device() {
        let launch =
            |kernel| Launch { kernel, groups: [64, 1, 1], bindings: [0; BINDINGS], params: [0; PARAMS] };
        let launches = vec![launch(Kernel::Attend); 1 << 14];
        for work_per_second in [2e10, 1e12, 2e13] {
            let time = Duration::from_secs_f64((1u64 << 41) as f64 / work_per_second);
            let mut watchdog = Watchdog::new(1);
            let submit = |_| {
                watchdog.next_serial();
                let pieces = watchdog.cut(&launches, launch(Kernel::Count)).len() - launches.len();
                watchdog.check(watchdog.expected, time).unwrap();
                time / pieces as u32
            };
            let times = Vec::from_iter((0..8).map(submit));
            assert!(times[4..].iter().all(|&time| time == times[7]), "{times:?}");
            assert!((PIECE_TIME / 4..=PIECE_TIME).contains(&times[7]), "{times:?}");
        }
    }
}
