"""Save small models with TensorFlow, and what it computes with them, for tests/tf/test_models.py.

    python tools/record_tensorflow_models.py [NAME...]

Run it with a Python that has tensorflow-cpu and Keras 3. Each model is one zip file, which holds `graph.pb`
or `saved_model/`, `steps.json`, and the arrays that the steps feed and fetch.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0", KERAS_BACKEND="tensorflow")

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

FOLDER = Path(__file__).parents[1] / "tests" / "tf" / "models"
v1, layers = tf.compat.v1, keras.layers
generator = np.random.default_rng(0)


def normal(*dims):
    return generator.standard_normal(dims).astype(np.float32)


def exported(model, *inputs):
    for weight in model.weights:
        if weight.name in ("bias", "beta", "gamma", "moving_mean", "moving_variance"):
            weight.assign(weight + abs(normal(*weight.shape)) / 4)
    return lambda path: model.export(path, verbose=False), [{"x": x} for x in inputs]


def saved(module, function, steps):
    return lambda path: tf.saved_model.save(module, path, signatures=function), steps


def recurrent():
    """Stacked, masked and bidirectional layers, whose loops read variables."""
    x = keras.Input((5,), dtype="int32", name="x")
    h = layers.Embedding(9, 4, mask_zero=True)(x)
    h = layers.GRU(3)(layers.Bidirectional(layers.LSTM(3, return_sequences=True))(h))
    tokens = np.array([[1, 5, 8, 0, 0], [2, 2, 7, 3, 4]], np.int32)
    return exported(keras.Model(x, layers.Dense(2)(h)), tokens, tokens[:1], tokens[1:])


def frozen_recurrent():
    """Freezing lowers each While to a v1 loop."""
    model = keras.Sequential([keras.Input((5, 2)), layers.GRU(3, return_sequences=True), layers.LSTM(2)])
    function = tf.function(lambda x: model(x), autograph=False)
    frozen = convert_variables_to_constants_v2(
        function.get_concrete_function(tf.TensorSpec((2, 5, 2), name="x"))
    )
    return frozen.graph.as_graph_def(), [(["Identity:0"], {"x:0": normal(2, 5, 2)})]


def batch_norm():
    x = keras.Input((8, 8, 3), name="x")
    h = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(4, 3)(x)))
    h = layers.ReLU()(layers.BatchNormalization()(layers.DepthwiseConv2D(3, depth_multiplier=2)(h)))
    y = layers.BatchNormalization()(layers.Dense(5)(layers.GlobalAveragePooling2D()(h)))
    return exported(keras.Model(x, y), normal(2, 8, 8, 3))


def training():
    """A step of Adam through the gradients of a While and an If, with dropout from a stateless generator."""
    module = tf.Module()
    module.model = model = keras.Sequential([keras.Input((4, 3)), layers.SimpleRNN(3), layers.Dense(1)])
    optimizer = keras.optimizers.Adam(0.05)
    optimizer.build(model.trainable_variables)
    module.state = [variable.value for variable in (*model.variables, *optimizer.variables)]

    @tf.function(input_signature=[tf.TensorSpec((2, 4, 3), name="x")], autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            y = model(tf.nn.experimental.stateless_dropout(x, 0.25, (1, 2)))
            loss = tf.cond(
                x[0, 0, 0] > 0, lambda: tf.reduce_sum(tf.tanh(y) * y), lambda: tf.reduce_sum(tf.exp(y))
            )
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return {"loss": loss}

    x = normal(2, 4, 3)
    return saved(module, step, [{"x": x}, {"x": -x}, {"x": x}, {"x": -x}])


def text():
    """A lookup table that the init op fills, and a variable that holds strings."""
    module = tf.Module()
    entries = tf.lookup.KeyValueTensorInitializer(["ant", "bee", "cat"], tf.constant([1, 2, 3], tf.int64))
    module.table = tf.lookup.StaticHashTable(entries, 0)
    module.embedding, module.labels = tf.Variable(normal(4, 3)), tf.Variable(["low", "", "hígh"])

    @tf.function(input_signature=[tf.TensorSpec((None,), tf.string, name="x")], autograph=False)
    def classify(x):
        words = tf.strings.lower(tf.strings.strip(x))
        scores = tf.nn.softmax(tf.tanh(tf.gather(module.embedding, module.table.lookup(words))) * 2)
        best = tf.strings.as_string(tf.reduce_max(scores, 1), precision=2)
        label = tf.strings.join([tf.gather(module.labels, tf.argmax(scores, 1)), best], "=")
        distinct, _, counts = tf.unique_with_counts(words)
        return {"label": label, "distinct": distinct, "counts": counts, "lengths": tf.strings.length(label)}

    return saved(module, classify, [{"x": np.array([b" Cat", b"dog", b"ant", b"cat"])}])


def preprocessing():
    """Keras's own layers for text and crosses, and every kind of table, in a checkpoint of many slices."""
    module, folder = tf.Module(), Path(tempfile.mkdtemp())
    (folder / "words.txt").write_text("ant\t5\nbee\t7\n")
    lookup = tf.lookup
    module.listed = lookup.StaticHashTable(
        lookup.TextFileInitializer(str(folder / "words.txt"), tf.string, 0, tf.int64, 1), -1
    )
    module.dense = lookup.experimental.DenseHashTable(
        tf.int64, tf.float32, [0.0, 0.5], -2, -3, initial_num_buckets=8
    )
    module.rows = lookup.experimental.MutableHashTable(tf.string, tf.int64, [0, 0])
    module.dense.insert(np.int64([5, 9, 4]), normal(3, 2))
    module.dense.remove(np.int64([4]))
    module.rows.insert(["bee"], np.int64([[3, 4]]))
    module.words = layers.TextVectorization(
        vocabulary=["ant", "bee", "ant bee"], ngrams=2, output_mode="count"
    )
    module.embedding = tf.Variable(normal(70, 3))

    @tf.function(input_signature=[tf.TensorSpec((None,), tf.string, name="x")], autograph=False)
    def serve(x):
        tokens = tf.strings.split(x)
        ids = tf.sparse.map_values(tf.strings.to_hash_bucket_fast, tokens.to_sparse(), 70)
        doubled = tf.map_fn(
            lambda row: tf.concat([row, row], 0),
            tokens,
            fn_output_signature=tf.RaggedTensorSpec([None], tf.string),
        )
        return {
            "bags": tf.nn.safe_embedding_lookup_sparse(module.embedding, ids),
            "counts": module.words(x),
            "dense": module.dense.lookup(module.listed.lookup(tokens.values)),
            "doubled": tf.strings.reduce_join(doubled, 1, separator="+"),
            "rows": module.rows.lookup(x),
        }

    options = tf.saved_model.SaveOptions(
        experimental_sharding_callback=tf.train.experimental.MaxShardSizePolicy(300)
    )
    batches = [b"Ant bee!", b"", b"bee"], [b"cat ant ant bee"]
    return lambda path: tf.saved_model.save(module, path, serve, options), [
        {"x": np.array(x)} for x in batches
    ]


def composite():
    """A signature that takes and gives sparse and ragged tensors, and a table with no variable beside it."""
    with tf.Graph().as_default() as graph:
        sparse = v1.sparse_placeholder(tf.float32, name="sparse")
        ragged = v1.ragged.placeholder(tf.float32, 1, [], name="ragged")
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
        fill = table.insert(np.int64([1]), [10.0])
        outputs = {"scaled": sparse * 2.0, "shifted": ragged + table.lookup(np.int64(1))}

    def save(path):
        with v1.Session(graph=graph) as session:
            session.run(fill)
            v1.saved_model.simple_save(session, path, {"sparse": sparse, "ragged": ragged}, outputs)

    return save, []


def from_jax():
    """`XlaCallModule` with sizes left open, a loop, and two platforms."""
    import jax
    from jax.experimental import jax2tf
    from jaxlib.mlir.dialects import stablehlo
    from tensorflow.core.protobuf import saved_model_pb2

    def apply(w, x):
        _, sums = jax.lax.scan(lambda h, row: (jax.numpy.tanh(h + row),) * 2, x[0], x)
        return jax.nn.softmax(sums.reshape(-1, 3) @ w)[1:] / x.shape[0], jax.numpy.cumsum(x, 1).mean(0)

    module = tf.Module()
    module.w = tf.Variable(normal(3, 2))
    converted = jax2tf.convert(
        apply,
        polymorphic_shapes=[None, "b, n, _"],
        with_gradient=False,
        native_serialization_platforms=("tpu", "cpu"),
    )

    @tf.function(input_signature=[tf.TensorSpec((None, None, 3), name="x")], autograph=False)
    def serve(x):
        scores, means = converted(module.w, x + 1)
        return {"scores": scores * 2, "means": means}

    def save_for_older_jax(path):
        tf.saved_model.save(module, path, serve)
        file = Path(path, "saved_model.pb")
        model = saved_model_pb2.SavedModel.FromString(file.read_bytes())
        for function in model.meta_graphs[0].graph_def.library.function:
            for attribute in (
                node.attr["module"] for node in function.node_def if node.op == "XlaCallModule"
            ):
                plain = stablehlo.deserialize_portable_artifact_str(attribute.s)
                attribute.s = stablehlo.serialize_portable_artifact_str(plain, "1.10.0")
        file.write_bytes(model.SerializeToString())

    return save_for_older_jax, ([{"x": normal(*dims, 3)} for dims in ((2, 3), (5, 7), (6, 8), (5, 8))])


def v1_scan():
    """v1 loops and conditionals over TensorArrays, their gradients over Stacks, and ref variables."""
    v1.disable_control_flow_v2()
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, (None, 3), "x")
        w = v1.Variable(normal(3, 3), name="w", use_resource=False)

        def cell(h, row):
            z = tf.tanh(tf.linalg.matvec(w, h) + row)
            return tf.cond(row[0] > 0, lambda: z * z - 0.5, lambda: z)

        loss = tf.reduce_sum(tf.scan(cell, x, tf.ones(3)) ** 2, name="loss")
        tf.identity(tf.gradients(loss, x)[0], "slope")
        v1.train.MomentumOptimizer(0.1, 0.9).minimize(loss, name="train")
        v1.global_variables_initializer()
    v1.enable_control_flow_v2()
    steps = [(["init"], {})]
    for count in (4, 1, 4):
        steps += [(fetches, {"x:0": normal(count, 3)}) for fetches in (["loss:0", "slope:0"], ["train"])]
    return graph.as_graph_def(), [*steps, (["w:0"], {})]


def lists():
    """Lists that grow, that hold elements of different shapes, and that are gathered and scattered."""
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, (4, 2), "x")
        empty = tf.TensorArray(tf.float32, 0, dynamic_size=True, infer_shape=False)
        _, grown = tf.while_loop(lambda i, _: i < 3, lambda i, a: (i + 1, a.write(i, x[: i + 1])), (0, empty))
        tf.identity(grown.concat(), "ragged")
        tf.identity(grown.size(), "size")
        tf.identity(tf.TensorArray(tf.float32, 6).scatter([5, 0, 2, 1], x).gather([0, 5, 3]), "picked")
        tf.identity(tf.map_fn(lambda row: tf.cumsum(tf.map_fn(tf.sin, row)), x), "nested")
        tf.identity(tf.concat(tf.dynamic_partition(x, [1, 0, 1, 0], 2), 0), "partitioned")
        square = x[:2] + tf.eye(2)
        tf.identity(tf.linalg.solve(square, tf.linalg.inv(square), adjoint=True), "solved")
        tf.identity(tf.linalg.svd(x, compute_uv=False), "singular")
        boxes = tf.concat([x / 8, x / 8 + 1], 1)
        tf.identity(tf.image.non_max_suppression(boxes, x[:, 0], 3, 0.7), "kept")
    names = ["ragged", "size", "picked", "nested", "partitioned", "solved", "singular", "kept"]
    return graph.as_graph_def(), [([f"{name}:0" for name in names], {"x:0": normal(4, 2)})]


def record(make, folder):
    model, steps = make()
    if callable(model):
        model(str(folder / "saved_model"))
        (folder / "saved_model" / "fingerprint.pb").unlink(missing_ok=True)
    else:
        model.ClearField("debug_info")
        (folder / "graph.pb").write_bytes(model.SerializeToString(deterministic=True))
    arrays, records = {}, []
    with tf.Graph().as_default(), v1.Session() as session:
        if callable(model):
            signature = v1.saved_model.load(session, ["serve"], str(folder / "saved_model")).signature_def
            inputs, outputs = signature["serving_default"].inputs, signature["serving_default"].outputs
            fetches = [outputs[key].name for key in sorted(outputs)]
            steps = [(fetches, {inputs[key].name: x for key, x in feeds.items()}) for feeds in steps]
        else:
            tf.import_graph_def(model, name="")
        for number, (fetches, feeds) in enumerate(steps):
            records.append({"fetches": fetches, "feeds": list(feeds)})
            for name, x in (feeds | dict(zip(fetches, session.run(fetches, feeds), strict=True))).items():
                if x is not None:
                    x = np.asarray(x)
                    arrays[f"{number}/{name}"] = x.astype(bytes) if x.dtype == object else x
    np.savez(folder / "arrays.npz", **arrays)
    (folder / "steps.json").write_text(json.dumps(records))


MODELS = {
    make.__name__: make
    for make in (
        recurrent,
        frozen_recurrent,
        batch_norm,
        training,
        text,
        v1_scan,
        lists,
        preprocessing,
        composite,
        from_jax,
    )
}

if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        keras.utils.set_random_seed(0)
        generator = np.random.default_rng(0)
        with tempfile.TemporaryDirectory() as scratch:
            record(MODELS[name], Path(scratch))
            shutil.make_archive(str(FOLDER / name), "zip", scratch)
