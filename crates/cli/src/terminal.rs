//! All that goes to stderr: progress, notes, warnings and errors. stdout has only results.

use std::fmt::{Debug, Display};
use std::io::{self, Write};
use std::panic;
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use burn_offload_core::device::Fault;
use burn_offload_pipelines::Event;
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use tracing::Level;
use tracing::field::Field;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

/// The libraries name their options in their messages. Here each is a flag.
const FLAGS: [(&str, &str); 14] = [
    ("`ModelOptions::allow_unused`", "--allow-unused"),
    ("`RunOptions::allow_unused`", "--allow-unused"),
    ("`RunOptions::loras`", "--lora"),
    ("`RunOptions::precision`", "--dtype"),
    ("`RunOptions::storage`", "--storage"),
    ("`Processor::Cpu`", "--backend cpu"),
    ("`TextOptions::draft`", "--draft"),
    ("`TextOptions::resident`", "--no-offload"),
    ("`DiffusionOptions::encoders`", "--prompt"),
    ("`DiffusionOptions::model`", "--model"),
    ("`DiffusionOptions::transformer`", "--transformer"),
    ("`DiffusionOptions::transformer_2`", "--transformer-2"),
    ("`DiffusionOptions::loras_2`", "--lora-2"),
    ("`DiffusionRequest::guidance_2`", "--guidance-2"),
];
const BYTES: &str = "{msg}{prefix} {wide_bar} {bytes}/{total_bytes}, {eta} left";
const SHARE: &str = "{msg}{prefix} {wide_bar} {percent:>3}%";
const STEPS: &str = "{msg}{prefix} {wide_bar} {pos}/{len}";

/// It is drawn only on a terminal.
static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// Turns an error or a panic into one line and an exit code.
pub fn exit_with(main: fn() -> Result<()>) -> ExitCode {
    let own = ["burn_offload_hub", "burn_offload_pipelines"].map(|it| (it, Level::INFO));
    let shown = Targets::new().with_default(Level::WARN).with_targets(own);
    tracing_subscriber::registry().with(shown).with(Notes).init();
    // An op can fail only by panicking, and its cause comes back as this program's error.
    if std::env::var_os("RUST_BACKTRACE").is_none_or(|it| it == "0") {
        panic::set_hook(Box::new(|_| ()));
    }
    let outcome = Fault::catch(|| Ok(main())).unwrap_or_else(|panic| Err(panic.into()));
    clear_progress();
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    note(with_flags(format!("error: {error:#}")));
    ExitCode::FAILURE
}

/// Writes a line on stderr. Unlike `eprintln!` it does not panic if nobody is listening.
pub fn note(text: impl Display) {
    clear_progress();
    let _ = writeln!(io::stderr(), "{text}");
}

/// Writes a piece of a model's reasoning on stderr, which is dim on a terminal.
pub fn show_reasoning(text: &str) {
    clear_progress();
    let _ = write!(io::stderr(), "{}", console::style(text).dim().for_stderr());
}

/// Writes a result on stdout, at once.
pub fn print(text: impl Display) -> io::Result<()> {
    clear_progress();
    write!(io::stdout(), "{text}").and_then(|()| io::stdout().flush())
}

pub fn with_flags(message: String) -> String {
    FLAGS.iter().fold(message, |message, (option, flag)| message.replace(option, flag))
}

pub fn show_progress(event: Event) {
    match event {
        Event::Download { file, done, total: Some(total) }
            if burn_offload_hub::shows_progress() =>
        {
            draw(file, BYTES, done, total);
        }
        Event::Load { model, done, total } => draw(&format!("Loading {model}"), SHARE, done, total),
        Event::Prompt { done, total } => {
            draw("Reading the prompt", SHARE, done as u64, total as u64)
        }
        Event::StageStarted { model } => draw(&format!("Running {model}"), "{msg}{prefix}", 0, 1),
        Event::Step { done, total, time } => {
            let label = format!("Denoising, {}", time_left(done, total, time));
            draw(&label, STEPS, done as u64, total as u64)
        }
        Event::Frame { done, total } => draw("Decoding", STEPS, done as u64, total as u64),
        _ => {}
    }
}

/// If the other steps take as long as the last.
pub fn time_left(done: usize, total: usize, step: Duration) -> String {
    format!("{} left", HumanDuration(step * (total - done) as u32))
}

/// Says on the present bar why it stands still. Without a bar it says nothing, as a new one would
/// overwrite a line of the reply.
#[cfg(feature = "cuda")]
pub fn count_compilation() {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    static COMPILED: AtomicUsize = AtomicUsize::new(0);
    let count = COMPILED.fetch_add(1, Relaxed) + 1;
    bar()
        .iter()
        .for_each(|it| it.set_prefix(format!(" (compiling kernel {count} for a first run)")));
}

pub fn clear_progress() {
    if let Some(bar) = bar().take() {
        bar.finish_and_clear();
    }
}

/// Says that what has been piped in was not read, and `why`.
#[cfg(unix)]
pub fn warn_of_unread_input(why: &str) {
    use std::io::IsTerminal;

    // Reading it could wait for ever, or take lines that a shell's loop has yet to read.
    if !io::stdin().is_terminal() && rustix::io::ioctl_fionread(io::stdin()).is_ok_and(|it| it > 0)
    {
        note(format!("warning: the text that was piped in is not read, as {why}."));
    }
}

#[cfg(not(unix))]
pub fn warn_of_unread_input(_: &str) {}

fn bar() -> MutexGuard<'static, Option<ProgressBar>> {
    BAR.lock().unwrap_or_else(PoisonError::into_inner)
}

fn draw(label: &str, template: &str, done: u64, total: u64) {
    let mut bar = bar();
    if let Some(other) = bar.take_if(|it| it.message() != label) {
        other.finish_and_clear();
    }
    let new = || {
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        ProgressBar::new(total).with_style(style).with_message(label.to_owned()).with_position(done)
    };
    let bar = bar.get_or_insert_with(new);
    bar.set_prefix("");
    bar.set_position(done);
}

/// Shows what the libraries log.
struct Notes;

impl<S: tracing::Subscriber> Layer<S> for Notes {
    fn on_event(&self, event: &tracing::Event, _: Context<S>) {
        let mut parts = Vec::new();
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => parts.insert(0, format!("{value:?}")),
            name => parts.push(format!("{name}: {value:?}")),
        });
        let prefix = if *event.metadata().level() == Level::INFO { "" } else { "warning: " };
        note(with_flags(format!("{prefix}{}", parts.join("; "))));
    }
}
