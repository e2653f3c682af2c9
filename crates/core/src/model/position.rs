//! Keeps track of where a walk is in a model.

#[derive(Default)]
pub struct Position {
    /// Each field's name, and the type of the container that has it.
    steps: Vec<(String, String)>,
}

impl Position {
    pub fn enter(&mut self, name: &str, container: &str) {
        self.steps.push((name.to_owned(), container.to_owned()));
    }

    pub fn exit(&mut self) {
        self.steps.pop();
    }

    pub fn path(&self) -> String {
        self.path_of(self.steps.len())
    }

    /// The path of the enclosing element of the outermost list.
    pub fn block(&self) -> Option<String> {
        self.steps.iter().position(is_list).map(|depth| self.path_of(depth + 1))
    }

    pub fn path_without_variants(&self) -> String {
        let fields = self.steps.iter().filter(|(_, container)| !container.starts_with("Enum:"));
        fields.map(|(name, _)| &**name).collect::<Vec<_>>().join(".")
    }

    /// The path with its list indices left out, which is the same for every element of a list.
    pub fn path_without_indices(&self) -> String {
        let names = self.steps.iter().map(|step| if is_list(step) { "" } else { &*step.0 });
        names.collect::<Vec<_>>().join(".")
    }

    /// The innermost field's name, and the type that has it.
    pub fn last(&self) -> Option<&(String, String)> {
        self.steps.last()
    }

    /// The type of each module on the path, outermost first. Lists and tuples have none.
    pub fn types(&self) -> Vec<Option<String>> {
        let name = |(_, container): &(_, String)| Some(container.split_once(':')?.1.to_owned());
        self.steps.iter().map(name).collect()
    }

    pub fn is_in(&self, container: &str) -> bool {
        self.steps.last().is_some_and(|step| step.1 == container)
    }

    fn path_of(&self, depth: usize) -> String {
        self.steps[..depth].iter().map(|(name, _)| &**name).collect::<Vec<_>>().join(".")
    }
}

fn is_list((_, container): &(String, String)) -> bool {
    container == "Vec" || container == "Array"
}
