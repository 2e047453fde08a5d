//! Geometry and saved state, on generated enclaves.

use super::*;
use crate::addr::PAGE;
use crate::ids::{Pid, Time};
use crate::memory::fake::FakeMemory;
use crate::unwind::Register;

pub const HOST: [u64; 2] = [0x7ffc_0000_0f00, 0x7ffc_0000_0f80];

/// One thread of an enclave.
#[derive(Clone, Copy, Debug)]
pub struct Thread {
    pub geometry: Geometry,
    pub tcs: u64,
    pub ssa: u64,
    pub entry: u64,
}

impl Thread {
    pub const USUAL: Self = Self {
        geometry: Geometry { base: Addr(0x7f00_0010_0000), frame_size: PAGE },
        tcs: 0x8_0000,
        ssa: 0x8_1000,
        entry: 0x1000,
    };

    pub fn at(self, offset: u64) -> Addr {
        self.geometry.base.plus(offset)
    }

    /// Does what an AEX does for each of `frames`, oldest first.
    pub fn exit(self, frames: &[FrameState], host: [u64; 2], memory: &mut FakeMemory) -> Aex {
        let gs_base = self.tcs + 0x100;
        let in_use = frames.len() as u64 | 4 << 32;
        memory.put_words(self.at(self.tcs + 16), &[self.ssa, in_use, self.entry, 0, 0, gs_base]);
        memory.put(self.at(self.ssa), &vec![0; 4 * self.geometry.frame_size as usize]);
        for (frame, index) in frames.iter().zip(1..) {
            let area = self.at(self.ssa + index * self.geometry.frame_size - 184);
            let saved = [Register::RBX, Register::RSP, Register::RBP];
            memory.put_words(
                area.plus(24),
                &saved.map(|register| frame.known(register).unwrap_or(0)),
            );
            memory.put_words(
                area.plus(136),
                &[frame.pc.addr().0, host[0], host[1], 0, 0, self.at(gs_base).0],
            );
        }
        Aex { tcs: self.at(self.tcs), host_sp: host[0], host_bp: host[1] }
    }

    fn exit_at(self, offsets: &[u64], memory: &mut FakeMemory) -> Aex {
        let frame = |offset: &u64| {
            FrameState::new(Pc::Interrupted(self.at(*offset))).with(Register::RSP, *offset)
        };
        self.exit(&offsets.iter().map(frame).collect::<Vec<_>>(), HOST, memory)
    }
}

fn locate(aex: Aex, memory: &FakeMemory) -> Result<ExitedThread, StateError> {
    SsaLocator::default().locate(Pid(1), aex, Time(0), memory)
}

#[test]
fn any_layout_is_found_beside_an_enclave_that_the_same_thread_has_entered() {
    let mut random = fastrand::Rng::with_seed(6);
    for _ in 0..200 {
        let size = 1 << random.u32(20..36);
        let base = Addr([0, size * random.u64(1..1000)][usize::from(random.u8(..8) > 0)]);
        let [tcs, ssa] = [0, 1]
            .map(|half| (random.u64(2..size / 2 / PAGE - 32) + half * size / 2 / PAGE) * PAGE);
        let (tcs, ssa) = if random.bool() { (tcs, ssa) } else { (ssa, tcs) };
        let geometry = Geometry { base, frame_size: random.u64(1..=6) * PAGE };
        let thread = Thread { geometry, tcs, ssa, entry: 0x1000 };
        let offsets = &[0x1100, 0x1200, 0x1300][..random.usize(1..=3)];

        let mut memory = FakeMemory::default();
        for neighbour in [base.minus(size), base.plus(size)] {
            Thread { geometry: Geometry { base: neighbour, ..geometry }, ..thread }
                .exit_at(&[0x1f00], &mut memory);
        }
        let exited = locate(thread.exit_at(offsets, &mut memory), &memory).unwrap();
        assert_eq!((exited.geometry, exited.entry), (geometry, thread.at(0x1000)), "{thread:x?}");
        let contexts: Vec<_> = exited.contexts(&memory).map(Result::unwrap).collect();
        assert_eq!(contexts.len(), offsets.len());
        for (mut frame, offset) in contexts.into_iter().zip(offsets.iter().rev()) {
            assert_eq!(
                (frame.pc.addr(), frame.sp(&memory)),
                (thread.at(*offset), Ok(Addr(*offset)))
            );
        }
    }
}

#[test]
fn a_known_thread_costs_four_words_and_a_new_enclave_in_its_place_is_noticed() {
    let (mut locator, mut memory) = (SsaLocator::default(), FakeMemory::default());
    for frame_size in [3 * PAGE, PAGE] {
        let thread =
            Thread { geometry: Geometry { frame_size, ..Thread::USUAL.geometry }, ..Thread::USUAL };
        let aex = thread.exit_at(&[0x1100], &mut memory);
        for _ in 0..2 {
            memory.words_read.set(0);
            assert_eq!(
                locator.locate(Pid(1), aex, Time(0), &memory).unwrap().geometry,
                thread.geometry
            );
        }
        assert_eq!(memory.words_read.get(), 4);
    }
}

#[test]
fn a_state_that_is_not_this_exits_is_refused() {
    let mut memory = FakeMemory::default();
    let unreadable = Aex { tcs: Addr(0x1000), host_sp: HOST[0], host_bp: HOST[1] };
    assert_eq!(locate(unreadable, &memory).unwrap_err(), StateError::Production);
    let resumed = Thread::USUAL.exit_at(&[], &mut memory);
    assert_eq!(locate(resumed, &memory).unwrap_err(), StateError::Resumed);
    let of_another_thread =
        Aex { host_sp: HOST[0] + 0x10_0000, ..Thread::USUAL.exit_at(&[0x1100], &mut memory) };
    assert_eq!(locate(of_another_thread, &memory).unwrap_err(), StateError::NotFound);
}

#[test]
fn processes_with_a_wild_tcs_each_get_their_pause() {
    let (mut locator, mut memory) = (SsaLocator::default(), FakeMemory::default());
    let wild = Aex { host_sp: 1, ..Thread::USUAL.exit_at(&[0x1100], &mut memory) };
    let reads = [1, 2, 1, 2].map(|pid| {
        assert!(locator.locate(Pid(pid), wild, Time(1), &memory).is_err());
        memory.reads.take()
    });
    assert!(reads[0] > 32 && reads[1] > 32 && reads[2..] == [1, 1], "{reads:?}");
}

#[test]
fn a_wild_tcs_costs_a_bounded_number_of_reads() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..500 {
        let mut memory = FakeMemory::default();
        let aex =
            Aex { tcs: Addr(random.u64(1..1 << 35) * PAGE), host_sp: HOST[0], host_bp: HOST[1] };
        let mut fields = [0; 9].map(|_| random.u64(..) >> random.u32(..64));
        fields[3] = random.u64(1..12) | random.u64(..12) << 32;
        memory.put_words(aex.tcs, &fields);
        assert_eq!(locate(aex, &memory).unwrap_err(), StateError::NotFound);
        assert!(memory.words_read.get() < 4000);
    }
}
