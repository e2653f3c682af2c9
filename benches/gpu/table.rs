//! Results, as a table or as JSON.

use serde_json::{Map, Value, json};

pub type Row = Vec<(&'static str, Value)>;

pub struct Table(pub Vec<Row>);

impl Table {
    pub fn print(&self, benchmark: &str, card: &str, as_json: bool) {
        if as_json {
            let object = |row: &Row| -> Map<_, _> {
                row.iter().map(|(key, value)| ((*key).to_owned(), value.clone())).collect()
            };
            let rows: Vec<_> = self.0.iter().map(object).collect();
            return println!("{}", json!({ "benchmark": benchmark, "card": card, "rows": rows }));
        }
        // Each row becomes a column, as there are more figures than cases.
        println!("\n{benchmark}, on {card}");
        for (index, (key, _)) in self.0.first().into_iter().flatten().enumerate() {
            let cells: Vec<_> = self.0.iter().map(|row| cell(&row[index].1)).collect();
            println!("{key:<26}{}", cells.concat());
        }
    }
}

fn cell(value: &Value) -> String {
    match value.as_f64().filter(|_| value.is_f64()) {
        Some(number) => format!("{number:>14.4}"),
        None => format!("{:>14}", value.to_string()),
    }
}

pub fn millis(seconds: f64) -> Value {
    json!(seconds * 1e3)
}
