//! Reaches the hooks of a model's parameters, which Burn hides from visitors and mappers.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use burn::module::{Module, ModuleVisitor, Reparameterization};
use burn_offload_core::model::Position;

use super::walk::{Change, Float, walk};
use crate::hook::{CONTAINER, HANDOVER, Handover, Hook};
use crate::term::Term;

/// Each reparameterization by the path of its parameter.
#[derive(Default)]
pub(super) struct Hooks {
    own: HashMap<String, Box<dyn Any>>,
    /// The others, each with its name.
    pub foreign: Vec<(String, String)>,
    /// In the order of declaration.
    pub first_own: Option<String>,
}

impl Hooks {
    pub fn of(model: &impl Module) -> Self {
        let mut finder = Finder::default();
        model.visit(&mut finder);
        finder.hooks
    }

    pub fn get<const D: usize>(&self, path: &str) -> Option<&Hook<D>> {
        self.own.get(path)?.downcast_ref()
    }
}

#[derive(Default)]
struct Finder {
    position: Position,
    hooks: Hooks,
}

impl ModuleVisitor for Finder {
    fn enter_module(&mut self, name: &str, container: &str) {
        match (container, name) {
            (CONTAINER, Hook::<1>::NAME) => HANDOVER.set(Handover::Wanted),
            (CONTAINER, _) => self.hooks.foreign.push((self.position.path(), name.to_owned())),
            _ => {}
        }
        self.position.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.position.exit();
        if let Handover::Hook(hook) = HANDOVER.take() {
            self.hooks.first_own.get_or_insert_with(|| self.position.path());
            self.hooks.own.insert(self.position.path(), hook);
        }
    }
}

/// `change` gets each float parameter's path and terms. One with a foreign reparameterization must
/// get none.
pub(super) fn change_terms<M: Module>(
    model: M,
    change: impl FnMut(&str, &mut Vec<Arc<Term>>),
) -> M {
    let hooks = Hooks::of(&model);
    walk(model, &mut Editor { hooks, change })
}

struct Editor<F> {
    hooks: Hooks,
    change: F,
}

impl<F: FnMut(&str, &mut Vec<Arc<Term>>)> Change for Editor<F> {
    fn float<const D: usize>(&mut self, at: &Position, param: Float<D>) -> Float<D> {
        let path = at.path();
        let present = self.hooks.get::<D>(&path);
        let mut hook = present.cloned().unwrap_or_default();
        (self.change)(&path, &mut hook.terms);
        match present {
            Some(_) => HANDOVER.set(Handover::Hook(Box::new(hook))),
            None if !hook.terms.is_empty() => return param.apply_reparameterization(hook),
            None => {}
        }
        param
    }
}
