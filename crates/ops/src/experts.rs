//! A mixture of gated feed-forward layers.

use burn::prelude::*;
use burn::tensor::ops::FloatTensor;
use burn::tensor::{DType, IndexingUpdateOp};
use burn_offload_kernels::{ExpertsOp, ExpertsStep, Op, Projection};

use crate::launcher::{self, Call, Launcher, float_type, unwrap, wrap};
use crate::{linear, swiglu};

/// The weights of one layer's experts. Each expert computes `down(silu(gate(x)) × up(x))`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Experts<B: Backend> {
    /// `gate`, `up` and `down`, each as `[experts, out, in]`. GGUF files have these.
    Stacked([Tensor<B, 3>; 3]),
    /// The same with `gate` and `up` in one tensor, where each expert has the gate's outputs first.
    Fused([Tensor<B, 3>; 2]),
    /// Each expert's `gate`, `up` and `down` as `[in, out]`, which is how a `Linear` shows them.
    Separate(Vec<[Tensor<B, 2>; 3]>),
}

/// How tokens choose among the experts.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    per_token: usize,
    is_normalized: bool,
}

impl Routing {
    /// Each token takes the `count` experts with the highest scores, and of equal ones the first.
    /// Their shares are a softmax over them.
    pub fn top(count: usize) -> Self {
        Self { per_token: count, is_normalized: true }
    }

    /// With `false` the softmax runs over all experts, so that the shares add up to less than one.
    #[must_use]
    pub fn normalized(self, is_normalized: bool) -> Self {
        Self { is_normalized, ..self }
    }
}

/// Sends each row of `x`, `[tokens, width]`, through the experts that its row of `scores` chooses,
/// and adds up their results by their shares.
///
/// # Panics
///
/// If the shapes disagree, or the routing takes no expert or more than there are.
pub fn routed_experts<B: Backend>(
    x: Tensor<B, 2>,
    scores: Tensor<B, 2>,
    experts: Experts<B>,
    routing: Routing,
) -> Tensor<B, 2> {
    let ([tokens, width], count) = (x.dims(), scores.dims()[1]);
    let Routing { per_token, is_normalized } = routing;
    let hidden = experts.hidden_size(count, width).filter(|_| scores.dims()[0] == tokens);
    let hidden = hidden.unwrap_or_else(|| {
        let (x, scores) = (x.dims(), scores.dims());
        panic!("the experts' shapes do not fit an input of {x:?} and scores of {scores:?}")
    });
    assert!((1..=count).contains(&per_token), "a token cannot take {per_token} of {count} experts");

    let op = float_type(x.dtype()).filter(|_| scores.dtype() == x.dtype()).map(|dtype| ExpertsOp {
        dtype,
        tokens,
        width,
        hidden,
        experts: count,
        per_token,
        is_normalized,
    });
    let fast = launcher::of::<B>(&x.device()).zip(op).and_then(|(launcher, op)| {
        launcher.choose(&x.device(), &Op::Experts(op, ExpertsStep::Route))?;
        Some((launcher, op, experts.parts(launcher, x.dtype())?))
    });
    let Some((launcher, op, parts)) = fast else { return portable(x, scores, &experts, routing) };
    let output = launcher.run_banked(&op, [x, scores].map(unwrap), &parts);
    wrap(output.unwrap_or_else(|operands| one_by_one(op, operands, &experts)))
}

/// The same kernels as over a bank, for experts that must each be leased, as those on disk must.
fn one_by_one<B: Backend>(
    op: ExpertsOp,
    [x, scores]: [FloatTensor<B>; 2],
    experts: &Experts<B>,
) -> FloatTensor<B> {
    let device = B::float_device(&x);
    let call = |step| Call::<B>::of(&device, || Some(Op::Experts(op, step)));
    let call = |step| call(step).expect("the kernels were changed in the middle of an op");
    let [plan, mut hidden, mut results, loads] = call(ExpertsStep::Route).run(vec![scores]);
    let loads = wrap::<B, 1>(loads).into_data();
    let tiles = op.tiles_of(loads.iter::<f32>().map(|load| load as usize));
    for (expert, tiles) in tiles.into_iter().enumerate().filter(|(_, tiles)| !tiles.is_empty()) {
        let project = |projection, input, output| {
            let (step, matrix) = (
                ExpertsStep::Project { projection, tiles: tiles.clone() },
                unwrap(experts.matrix(expert, projection)),
            );
            let [output] = call(step).run(vec![input, matrix, plan.clone(), output]);
            output
        };
        hidden = project(Projection::Gate, x.clone(), hidden);
        hidden = project(Projection::Up, x.clone(), hidden);
        results = project(Projection::Down, hidden.clone(), results);
    }
    let [output] = call(ExpertsStep::Mix).run(vec![results, plan]);
    output
}

/// The tokens that have chosen one expert, and its share in each.
#[derive(Clone, Default)]
struct Assignment {
    tokens: Vec<i32>,
    shares: Vec<f32>,
}

fn portable<B: Backend>(
    x: Tensor<B, 2>,
    scores: Tensor<B, 2>,
    experts: &Experts<B>,
    routing: Routing,
) -> Tensor<B, 2> {
    let (mut mixed, device) = (x.zeros_like(), x.device());
    for (expert, Assignment { tokens, shares }) in assign(scores, routing).into_iter().enumerate() {
        mixed = match shares[..] {
            [] => continue,
            [share] if x.dims()[0] == 1 => mixed + experts.run(expert, x.clone()) * share,
            _ => {
                let tokens = Tensor::<B, 1, Int>::from_data(&tokens[..], &device);
                let shares = Tensor::<B, 1>::from_data(&shares[..], (&device, x.dtype()));
                let own = experts.run(expert, x.clone().select(0, tokens.clone()));
                mixed.select_assign(0, tokens, own * shares.unsqueeze_dim(1), IndexingUpdateOp::Add)
            }
        };
    }
    mixed
}

fn assign<B: Backend>(scores: Tensor<B, 2>, routing: Routing) -> Vec<Assignment> {
    let mut assignments = vec![Assignment::default(); scores.dims()[1]];
    let scores = Vec::from_iter(scores.into_data().iter::<f32>());
    for (token, scores) in (0..).zip(scores.chunks(assignments.len())) {
        let mut ranked = Vec::from_iter(0..scores.len());
        ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let best = &ranked[..routing.per_token];
        let weight = |&expert: &usize| (scores[expert] - scores[best[0]]).exp();
        let sharing = if routing.is_normalized { best } else { &ranked };
        let total: f32 = sharing.iter().map(weight).sum();
        for expert in best {
            assignments[*expert].tokens.push(token);
            assignments[*expert].shares.push(weight(expert) / total);
        }
    }
    assignments
}

impl<B: Backend> Experts<B> {
    /// Returns `None` unless there are `count` experts of this width, which are all alike.
    fn hidden_size(&self, count: usize, width: usize) -> Option<usize> {
        let hidden = match self {
            Self::Stacked([.., down]) | Self::Fused([.., down]) => down.dims()[2],
            Self::Separate(experts) => experts.first()?[2].dims()[0],
        };
        let (widening, narrowing) = ([count, hidden, width], [count, width, hidden]);
        let is_consistent = match self {
            Self::Stacked(all) => all.iter().map(Tensor::dims).eq([widening, widening, narrowing]),
            Self::Fused(all) => {
                all.iter().map(Tensor::dims).eq([[count, 2 * hidden, width], narrowing])
            }
            Self::Separate(experts) => {
                let shapes = [[width, hidden], [width, hidden], [hidden, width]];
                experts.len() == count
                    && experts.iter().all(|it| it.iter().map(Tensor::dims).eq(shapes))
            }
        };
        is_consistent.then_some(hidden)
    }

    /// As [`Launcher::run_banked`] takes them. Returns `None` if the kernels cannot read them all.
    fn parts(&self, launcher: &dyn Launcher<B>, dtype: DType) -> Option<Vec<Vec<FloatTensor<B>>>> {
        fn part<'a, B: Backend, const D: usize>(
            tensors: impl IntoIterator<Item = &'a Tensor<B, D>>,
            dtype: DType,
        ) -> Option<Vec<FloatTensor<B>>> {
            tensors
                .into_iter()
                .map(|it| (it.dtype() == dtype).then(|| unwrap(it.clone())))
                .collect()
        }
        let of_stacks =
            |stacks: &[Tensor<B, 3>]| stacks.iter().map(|it| part([it], dtype)).collect();
        let parts: Option<Vec<_>> = match self {
            Self::Stacked(stacks) => of_stacks(stacks),
            Self::Fused(stacks) => of_stacks(stacks),
            Self::Separate(all) => {
                (0..3).map(|at| part(all.iter().map(|it| &it[at]), dtype)).collect()
            }
        };
        parts.filter(|parts| !parts.iter().flatten().any(|it| launcher.has_adapter(it)))
    }

    /// As `[in, out]`.
    fn matrix(&self, expert: usize, projection: Projection) -> Tensor<B, 2> {
        match (self, projection) {
            (Self::Separate(experts), _) => experts[expert][projection as usize].clone(),
            (Self::Stacked(stacks), _) => matrix_in(&stacks[projection as usize], expert),
            (Self::Fused([_, down]), Projection::Down) => matrix_in(down, expert),
            (Self::Fused([both, down]), _) => {
                let hidden = down.dims()[2];
                matrix_in(both, expert).narrow(1, projection as usize * hidden, hidden)
            }
        }
    }

    fn run(&self, expert: usize, x: Tensor<B, 2>) -> Tensor<B, 2> {
        let project = |projection, x| linear(x, self.matrix(expert, projection), None);
        let gated = match self {
            // One product for both halves expands a packed matrix only once.
            Self::Fused([both, down]) => {
                let (both, hidden) = (linear(x, matrix_in(both, expert), None), down.dims()[2]);
                swiglu(both.clone().narrow(1, 0, hidden), both.narrow(1, hidden, hidden))
            }
            _ => swiglu(project(Projection::Gate, x.clone()), project(Projection::Up, x)),
        };
        project(Projection::Down, gated)
    }
}

fn matrix_in<B: Backend>(stack: &Tensor<B, 3>, expert: usize) -> Tensor<B, 2> {
    stack.clone().narrow(0, expert, 1).squeeze_dim::<2>(0).transpose()
}
