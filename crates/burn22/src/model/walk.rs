//! Maps and visits a model's parameters, each with its position.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId, ParamMapper};
use burn::tensor::{Bool, Int, Tensor};
use burn_offload_core::model::Position;

pub(super) type Float<const D: usize> = Param<Tensor<D>>;

pub(super) trait Change {
    fn float<const D: usize>(&mut self, at: &Position, param: Float<D>) -> Float<D>;

    fn int<const D: usize>(
        &mut self,
        _: &Position,
        param: Param<Tensor<D, Int>>,
    ) -> Param<Tensor<D, Int>> {
        param
    }

    fn bool<const D: usize>(
        &mut self,
        _: &Position,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        param
    }
}

pub(super) fn walk<M: Module>(model: M, change: &mut impl Change) -> M {
    model.map(&mut Walk { position: Position::default(), worker: change })
}

/// A parameter's id, and what it does to a tensor at load and at save. No initialiser runs.
pub(super) fn identity<const D: usize>(mut param: Float<D>) -> (ParamId, ParamMapper<Tensor<D>>) {
    if !param.is_initialized() {
        let blank =
            Tensor::<D>::empty([1; D], &param.lazy_device()).expand(param.lazy_shape().dims::<D>());
        let id = param.id;
        param = param.transform_for_load(blank, id);
    }
    let (id, _, mapper) = param.consume();
    (id, mapper)
}

struct Walk<'a, C> {
    position: Position,
    worker: &'a mut C,
}

impl<C: Change> ModuleMapper for Walk<'_, C> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.position.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.position.exit();
    }

    fn map_float<const D: usize>(&mut self, param: Float<D>) -> Float<D> {
        self.worker.float(&self.position, param)
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.worker.int(&self.position, param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.worker.bool(&self.position, param)
    }
}

/// Looks at parameters, each without its hook.
pub(super) trait Look {
    fn float<const D: usize>(&mut self, at: &Position, param: &Float<D>);

    fn int<const D: usize>(&mut self, _: &Position, _: &Param<Tensor<D, Int>>) {}

    fn bool<const D: usize>(&mut self, _: &Position, _: &Param<Tensor<D, Bool>>) {}
}

pub(super) fn look(model: &impl Module, look: &mut impl Look) {
    model.visit(&mut Walk { position: Position::default(), worker: look });
}

impl<L: Look> ModuleVisitor for Walk<'_, L> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.position.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.position.exit();
    }

    fn visit_float<const D: usize>(&mut self, param: &Float<D>) {
        self.worker.float(&self.position, param);
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.worker.int(&self.position, param);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.worker.bool(&self.position, param);
    }
}
