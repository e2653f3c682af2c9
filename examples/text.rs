//! Gets a reply from a language model, and prints it as it comes.

use std::io::{self, Write};

use burn_offload_pipelines::{Error, Event, Message, TextOptions, TextPipeline, TextRequest};

fn main() -> Result<(), Error> {
    let model = std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".to_owned());
    let mut pipeline = TextPipeline::load(TextOptions::new(model), |_| {})?;

    let request =
        TextRequest::chat([Message::system("Be brief."), Message::user("Why is the sky blue?")]);
    let reply = pipeline.reply(&request, |event| {
        if let Event::Text(text) = event {
            print!("{text}");
            let _ = io::stdout().flush();
        }
    })?;
    println!("\n\nThat was {} tokens.", reply.tokens.len());
    Ok(())
}
