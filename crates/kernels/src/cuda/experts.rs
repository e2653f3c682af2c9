//! Launches the kernels of routed experts: `route.cu`, `fetch.cu`, a product for each of an expert's
//! three matrices, and `mix.cu`.

use std::ops::Range;

use burn_offload_core::tensor::DType;
use bytemuck::{Pod, Zeroable, cast_slice};

use super::launch::{COMMON, ELEMENT, Launch, PLAN, Program, any_element_type};
use super::product::{self, MMA_TILE, Routed, Rows};
use super::tensor::CHUNK;
use super::{Buffer, Described, Output, Tensor, matvec};
use crate::op::{are_floats, fits_an_int};
use crate::{BankLayout, Card, ExpertsOp, ExpertsStep, Projection, Spec};

pub(super) static ROUTE: Program =
    Program::new("route", &[COMMON, ELEMENT, PLAN, include_str!("route.cu")]);
pub(super) static FETCH: Program =
    Program::new("fetch_experts", &[COMMON, PLAN, include_str!("fetch.cu")]);
pub(super) static MIX: Program =
    Program::new("mix_experts", &[COMMON, ELEMENT, PLAN, include_str!("mix.cu")]);

/// `route` has a thread for each.
const MAX_EXPERTS: usize = 1024;
/// The most turns that experts take in the staging memory.
pub const MAX_ROUNDS: usize = 4;
const FETCH_THREADS: usize = 512;
const MIX_THREADS: usize = 256;
/// The size of a tile and of a fetch in the plan.
const RECORD_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Plan {
    fetches_at: i64,
    rounds_at: i64,
    experts_at: i64,
    shares_at: i64,
    sorted_at: i64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RouteProblem {
    tokens: i64,
    experts: i64,
    per_token: i64,
    is_normalized: i64,
    scores_stride: i64,
    tile_pairs: i64,
    tiles: i64,
    slots: i64,
    staging_slots: i64,
    rounds: i64,
    slot_bytes: i64,
    slots_at: i64,
    host_address: i64,
    plan: Plan,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct FetchProblem {
    round: i64,
    slot_vectors: i64,
    plan: Plan,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct MixProblem {
    width: i64,
    per_token: i64,
    results_stride: i64,
    output_stride: i64,
    plan: Plan,
}

impl ExpertsOp {
    /// The experts that a pass can use at most.
    pub fn max_used(&self) -> usize {
        self.experts.min(self.pairs())
    }

    /// Each expert's tiles, from the loads that [`ExpertsStep::Route`] gave.
    pub fn tiles_of(&self, loads: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
        let ranges = loads.scan(0, |end, pairs| {
            let start = *end;
            *end += pairs.div_ceil(self.tile_pairs());
            Some(start..*end)
        });
        ranges.collect()
    }

    fn pairs(&self) -> usize {
        self.tokens * self.per_token
    }

    /// Tensor cores would round f32, so that takes each pair by itself however many there are.
    fn tile_pairs(&self) -> usize {
        if self.tokens > matvec::MAX_ROWS && self.dtype != DType::F32 { MMA_TILE } else { 1 }
    }

    fn max_tiles(&self) -> usize {
        self.pairs().min(self.pairs() / self.tile_pairs() + self.max_used())
    }

    /// The plan's layout, and its size in words.
    fn plan(&self) -> (Plan, usize) {
        let mut end = RECORD_BYTES * self.max_tiles();
        let mut next = |bytes: usize| {
            end += bytes;
            (end - bytes) as i64
        };
        let (fetches_at, rounds_at) =
            (next(RECORD_BYTES * self.experts), next(4 * (MAX_ROUNDS + 1)));
        let [experts_at, shares_at, sorted_at] = [4 * self.pairs(); 3].map(&mut next);
        (Plan { fetches_at, rounds_at, experts_at, shares_at, sorted_at }, end / 4)
    }

    /// The plan, and a row for each pair of the hidden values and of the results.
    fn workspace(&self) -> [Output; 3] {
        let rows = |width| Output::padded([self.pairs(), width], self.dtype);
        [Output::padded([self.plan().1], DType::F32), rows(self.hidden), rows(self.width)]
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Experts {
    op: ExpertsOp,
    step: ExpertsStep,
    multiprocessors: usize,
}

impl Experts {
    pub fn new(card: Card, &op: &ExpertsOp, step: &ExpertsStep) -> Option<Self> {
        let results = Spec { shape: [op.pairs(), op.width].into(), dtype: op.dtype };
        let is_covered = are_floats([&results])
            && op.experts <= MAX_EXPERTS
            && op.width.min(op.hidden) > 1
            && fits_an_int(op.max_tiles() * op.width.max(op.hidden).div_ceil(4));
        is_covered.then(|| Self { op, step: step.clone(), multiprocessors: card.multiprocessors })
    }

    pub fn reads_packed(&self) -> bool {
        matches!(self.step, ExpertsStep::Project { .. })
    }

    pub fn launch<B: Buffer>(
        &self,
        mut inputs: impl Iterator<Item = Tensor<B>>,
        outputs: &[Tensor<B>],
    ) {
        let (name, inputs) = (self.name(), &mut inputs);
        let mut next = || inputs.next().expect("the step has these operands");
        let first = next();
        if matches!(self.step, ExpertsStep::CopyExtras) {
            let extras = [first].into_iter().chain(inputs);
            return extras.zip(outputs).for_each(|(extra, copy)| extra.copy_into(copy));
        }
        let first = first.as_matrix(name);
        match &self.step {
            ExpertsStep::CopyExtras => unreachable!("it has run"),
            ExpertsStep::All(bank) => {
                let (memory, scores) = (next().buffer, next().as_matrix(name));
                let extras = Vec::from_iter(inputs);
                self.run_all(&first, (&memory, bank), (&scores, &extras), &outputs[0]);
            }
            ExpertsStep::Route => {
                let [plan, loads] = [0, 3].map(|it| &outputs[it].buffer);
                self.route(&first, None, [plan, plan, plan, loads]);
            }
            ExpertsStep::Project { projection, tiles } => {
                let ((stored, layout), plan) = (next().as_weight(name), next().buffer);
                let biases = inputs.nth(1);
                let rows = self.rows(*projection, &plan, biases.as_ref());
                let rows = Routed { tiles: tiles.clone(), ..rows };
                product::launch(&first, (&stored, &layout), Rows::Routed(rows), &outputs[0]);
            }
            ExpertsStep::Mix => {
                let plan = next().buffer;
                self.mix(&first, &plan, inputs.next().as_ref(), &outputs[0]);
            }
        }
    }

    fn run_all<B: Buffer>(
        &self,
        input: &Tensor<B>,
        (memory, bank): (&B, &BankLayout),
        (scores, extras): (&Tensor<B>, &[Tensor<B>]),
        output: &Tensor<B>,
    ) {
        let [plan, hidden, results] = self.op.workspace().map(|it| input.new_for(it, self.name()));
        let staging_bytes = self.staging(bank).0 * bank.slot_bytes;
        let staging = (staging_bytes > 0).then(|| memory.allocate(staging_bytes, self.name()));
        let (plan, staging) = (&plan.buffer, staging.as_ref().unwrap_or(memory));
        self.route(scores, Some(bank), [memory, staging, plan, plan]);
        for round in 0..self.staging(bank).1 {
            if bank.slots < self.op.experts {
                self.fetch(plan, round, bank);
            }
            let operands = [(input, &hidden), (input, &hidden), (&hidden, &results)];
            for (projection, (input, output)) in Projection::ALL.into_iter().zip(operands) {
                let (offset, layout) = &bank.matrices[projection as usize];
                let biases = self.op.has_biases.then(|| &extras[projection as usize]);
                let rows = self.rows(projection, plan, biases);
                let rows = Routed { round, offset_in_slot: Some(*offset), ..rows };
                product::launch(input, (memory, layout), Rows::Routed(rows), output);
            }
        }
        self.mix(&results, plan, extras.last().filter(|_| self.op.has_scales), output);
    }

    /// The staging slots that this pass can use, and its rounds.
    fn staging(&self, bank: &BankLayout) -> (usize, usize) {
        let waiting = self.op.max_used().saturating_sub(bank.slots);
        match waiting.min(bank.staging_slots) {
            0 => (0, 1),
            slots => (slots, waiting.div_ceil(slots).min(MAX_ROUNDS)),
        }
    }

    fn rows<'a, B>(
        &self,
        projection: Projection,
        plan: &'a B,
        biases: Option<&'a Tensor<B>>,
    ) -> Routed<'a, B> {
        Routed {
            plan: (plan, self.op.plan().0),
            tiles: 0..self.op.max_tiles(),
            tile_pairs: self.op.tile_pairs(),
            round: 0,
            offset_in_slot: None,
            pairs_per_input: if projection == Projection::Down { 1 } else { self.op.per_token },
            activation: (projection == Projection::Up).then_some(self.op.activation),
            biases,
        }
    }

    /// The buffers are the bank, the staging memory, the plan and the loads.
    fn route<B: Buffer>(&self, scores: &Tensor<B>, bank: Option<&BankLayout>, buffers: [&B; 4]) {
        let op = &self.op;
        let mut problem = RouteProblem {
            tokens: op.tokens as i64,
            experts: op.experts as i64,
            per_token: op.per_token as i64,
            is_normalized: op.is_normalized.into(),
            scores_stride: scores.strides[0] as i64,
            tile_pairs: op.tile_pairs() as i64,
            tiles: op.max_tiles() as i64,
            plan: op.plan().0,
            ..RouteProblem::zeroed()
        };
        if let Some(bank) = bank {
            let (staging_slots, rounds) = self.staging(bank);
            [problem.slots, problem.staging_slots, problem.rounds] =
                [bank.slots, staging_slots, rounds].map(|it| it as i64);
            [problem.slot_bytes, problem.slots_at] =
                [bank.slot_bytes, bank.slots_at].map(|it| it as i64);
            problem.host_address = bank.host_address as i64;
        }
        B::launch(Launch {
            program: &ROUTE,
            defines: [&any_element_type(op.dtype)[..], &[("HAS_BANK", bank.is_some().into())]]
                .concat(),
            blocks: 1,
            threads: op.experts.max(32 * op.tokens).next_power_of_two().min(MAX_EXPERTS),
            shared_bytes: 0,
            maps: Vec::new(),
            buffers: &[&[&scores.buffer][..], &buffers].concat(),
            problem: cast_slice(&[problem]),
        });
    }

    fn fetch<B: Buffer>(&self, plan: &B, round: usize, bank: &BankLayout) {
        B::launch(Launch {
            program: &FETCH,
            defines: any_element_type(DType::BF16).into(),
            blocks: self.multiprocessors,
            threads: FETCH_THREADS,
            shared_bytes: 0,
            maps: Vec::new(),
            buffers: &[plan],
            problem: cast_slice(&[FetchProblem {
                round: round as i64,
                slot_vectors: (bank.slot_bytes / 16) as i64,
                plan: self.op.plan().0,
            }]),
        });
    }

    fn mix<B: Buffer>(
        &self,
        results: &Tensor<B>,
        plan: &B,
        scales: Option<&Tensor<B>>,
        output: &Tensor<B>,
    ) {
        let op = &self.op;
        B::launch(Launch {
            program: &MIX,
            defines: [&any_element_type(op.dtype)[..], &[("HAS_SCALES", scales.is_some().into())]]
                .concat(),
            blocks: op.tokens * op.width.div_ceil(MIX_THREADS),
            threads: MIX_THREADS,
            shared_bytes: 0,
            maps: Vec::new(),
            buffers: &[&results.buffer, plan, &scales.unwrap_or(results).buffer, &output.buffer],
            problem: cast_slice(&[MixProblem {
                width: op.width as i64,
                per_token: op.per_token as i64,
                results_stride: results.strides[0] as i64,
                output_stride: output.strides[0] as i64,
                plan: op.plan().0,
            }]),
        });
    }
}

impl Described for Experts {
    fn name(&self) -> &'static str {
        match self.step {
            ExpertsStep::CopyExtras => "copy_extras",
            ExpertsStep::All(_) => "routed_experts",
            ExpertsStep::Route => ROUTE.entry_point,
            ExpertsStep::Project { .. } => "one_expert",
            ExpertsStep::Mix => MIX.entry_point,
        }
    }

    fn outputs(&self, dtype: DType) -> Vec<Output> {
        let op = &self.op;
        match self.step {
            ExpertsStep::CopyExtras => {
                let biases = [op.hidden, op.hidden, op.width].map(|it| [op.experts, it]);
                let biases = biases.into_iter().filter(|_| op.has_biases);
                let copy = |shape: [usize; 2]| Output::New {
                    spec: Spec { shape: shape.into(), dtype },
                    strides: vec![shape[1].next_multiple_of(CHUNK), 1],
                };
                biases.chain(op.has_scales.then_some([1, op.experts])).map(copy).collect()
            }
            ExpertsStep::Route => {
                [&op.workspace()[..], &[Output::padded([op.experts], DType::F32)]].concat()
            }
            ExpertsStep::Project { .. } => vec![Output::InPlace(3)],
            ExpertsStep::All(_) | ExpertsStep::Mix => {
                vec![Output::padded([op.tokens, op.width], dtype)]
            }
        }
    }
}
