//! A small recommender: a rating is the dot product of a user's and an item's embedding.
//!
//! Training is deterministic, and does not know where the embeddings are.

use std::collections::HashMap;

use rucx_ps::{Client, Optimizer, Result, Table, TableSpec};

const DIMENSION: usize = 8;
const USERS: u64 = 60;
const ITEMS: u64 = 40;
const BATCH: usize = 200;
const PASSES: usize = 15;
const RATE: f32 = 0.2;
const EPSILON: f32 = 1e-6;

/// Where the embeddings are.
pub trait Embeddings {
    fn put(&mut self, keys: &[u64], rows: &[f32]) -> Result<()>;
    fn get(&mut self, keys: &[u64], out: &mut [f32]) -> Result<()>;
    fn update(&mut self, keys: &[u64], gradients: &[f32]) -> Result<()>;
}

/// On the shards.
pub struct Sharded(Client, Table);

impl Sharded {
    pub fn new(mut client: Client) -> Result<Self> {
        let optimizer = Optimizer::Adagrad { rate: RATE, epsilon: EPSILON };
        let table = client.create_table(&TableSpec::new("embeddings", DIMENSION, optimizer))?;
        Ok(Self(client, table))
    }
}

impl Embeddings for Sharded {
    fn put(&mut self, keys: &[u64], rows: &[f32]) -> Result<()> {
        self.0.put(&self.1, keys, rows)
    }

    fn get(&mut self, keys: &[u64], out: &mut [f32]) -> Result<()> {
        self.0.get(&self.1, keys, out)
    }

    fn update(&mut self, keys: &[u64], gradients: &[f32]) -> Result<()> {
        self.0.update(&self.1, keys, gradients)
    }
}

/// In this process: each weight, with the sum of its squared gradients.
#[derive(Default)]
pub struct InProcess(HashMap<u64, [(f32, f32); DIMENSION]>);

impl Embeddings for InProcess {
    fn put(&mut self, keys: &[u64], rows: &[f32]) -> Result<()> {
        let rows = rows.as_chunks::<DIMENSION>().0.iter().map(|row| row.map(|weight| (weight, 0.0)));
        self.0.extend(keys.iter().copied().zip(rows));
        Ok(())
    }

    fn get(&mut self, keys: &[u64], out: &mut [f32]) -> Result<()> {
        for (key, row) in keys.iter().zip(out.as_chunks_mut().0) {
            *row = self.0[key].map(|(weight, _)| weight);
        }
        Ok(())
    }

    fn update(&mut self, keys: &[u64], gradients: &[f32]) -> Result<()> {
        for (&key, gradient) in keys.iter().zip(gradients.chunks(DIMENSION)) {
            for ((weight, sum), slope) in self.0.entry(key).or_default().iter_mut().zip(gradient) {
                *sum += slope * slope;
                *weight -= RATE * slope / (sum.sqrt() + EPSILON);
            }
        }
        Ok(())
    }
}

/// Trains on made-up ratings, and returns each pass's mean squared error.
pub fn train(embeddings: &mut impl Embeddings) -> Result<Vec<f32>> {
    let mut state = 1u64;
    let mut random = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    let all: Vec<_> = (0..USERS + ITEMS).collect();
    let tastes: Vec<[f32; 3]> = all.iter().map(|_| [random(), random(), random()]).collect();
    let start: Vec<_> = (0..all.len() * DIMENSION).map(|_| random() / 10.0).collect();
    embeddings.put(&all, &start)?;

    // Every pair of a user and an item, in an order that mixes them.
    let shuffled = (0..USERS * ITEMS).map(|index| index * 1009 % (USERS * ITEMS));
    let pairs: Vec<_> = shuffled.map(|index| [index / ITEMS, USERS + index % ITEMS]).collect();
    let mut losses = vec![0.0; PASSES];
    for loss in &mut losses {
        for batch in pairs.chunks(BATCH) {
            let (keys, mut gradients) = (batch.as_flattened(), Vec::new());
            let mut rows = vec![0.0; keys.len() * DIMENSION];
            embeddings.get(keys, &mut rows)?;
            for (pair, rows) in batch.iter().zip(rows.chunks(2 * DIMENSION)) {
                let (user, item) = rows.split_at(DIMENSION);
                let error = dot(user, item) - dot(&tastes[pair[0] as usize], &tastes[pair[1] as usize]);
                *loss += error * error / pairs.len() as f32;
                gradients.extend(item.iter().chain(user).map(|other| 2.0 * error * other));
            }
            embeddings.update(keys, &gradients)?;
        }
    }
    Ok(losses)
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}
