"""A Keras model as the weights, with the whole step inside tf.function."""

import keras
import tensorflow as tf

import unifiedopt as uo

keras.utils.set_random_seed(0)
x = tf.random.normal([256, 4])
y = x[:, :1] * x[:, 1:2]
model = keras.Sequential([keras.Input([4]), keras.layers.Dense(32, "tanh"), keras.layers.Dense(1)])
opt = uo.AdamW(uo.schedules.Cosine(0.05, total_steps=150), exclude_from_weight_decay="bias")


def loss(model, x, y):
    return tf.reduce_mean(tf.square(model(x) - y))


@tf.function(jit_compile=True)
def train(x, y):
    pairs = opt.gradient(loss, model, x, y)
    opt.apply_gradients(pairs)
    return pairs.loss


for step in range(101):
    value = train(x, y)
    if step % 25 == 0:
        print(f"step {step:3}  loss {value:.4f}")
