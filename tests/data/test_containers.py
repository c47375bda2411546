"""Other libraries' arrays, columns and tables give what NumPy's arrays of their values give."""

import copy
import functools
import tracemalloc
import uuid

import datasets
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from scipy import sparse
from torch import nn
from torch.utils.data import default_collate

import ipukeras as ik
from tests.support.training import assert_same, compiled, fit, mlp, sgd

_random = np.random.default_rng(0)
X = _random.normal(size=(21, 5)).astype("float32") * (_random.random((21, 5)) < 0.6)
Y, WEIGHTS = np.arange(21) % 3, _random.random(21).astype("float32")
NAMES = np.array(["ant", "bee", "cat"])
need = pytest.importorskip


class Stored:
    """Has as little as any array on disk, and notes how many rows it is asked for."""

    def __init__(self, array):
        self._array, self.shape, self.dtype, self.most = array, array.shape, array.dtype, 0

    def __getitem__(self, rows):
        assert not isinstance(rows, np.ndarray) or (np.diff(rows) > 0).all()
        self.most = max(self.most, np.arange(self.shape[0])[rows].size)
        return self._array[rows]


def columns(array):
    return {f"c{at}": column for at, column in enumerate(array.T)}


def frame(array):
    index = pd.MultiIndex.from_arrays([np.arange(len(array))[::-1] // 2, ["a"] * len(array)])
    return pd.DataFrame(columns(array), index) if array.ndim == 2 else pd.Series(array, index)


def partly_sparse(array):
    kind = pd.SparseDtype(array.dtype, 0)
    return frame(array).astype(dict.fromkeys(["c0", "c3"], kind) if array.ndim == 2 else kind)


def chunked(array):
    values = pa.array(array.tolist())
    return pa.chunked_array([values[:3], values[3:3], values[3:]])


def by_columns(of_table, of_column):
    return lambda array: of_table(columns(array)) if array.ndim == 2 else of_column(array)


def records(array):
    return np.rec.fromarrays(array.T, names=list(columns(array))) if array.ndim == 2 else array


def in_hdf5(array):
    file = h5py.File(uuid.uuid4().hex, "w", driver="core", backing_store=False)
    return file.create_dataset("values", data=array)


def hub_column(form, array):
    shuffled = datasets.Dataset.from_dict({"values": array[::-1].tolist()})
    need(form) if form in ("polars", "jax") else None
    return shuffled.select(range(len(array))[::-1]).with_format(form)["values"]


FORMATS = [None, "numpy", "torch", "arrow", "pandas", "polars", "jax"]
CONTAINERS = {
    "stored": Stored,
    "matrix": lambda a: np.asmatrix(a) if a.ndim == 2 else a,
    "masked": lambda a: np.ma.array(a, mask=False),
    "records": records,
    "h5py": in_hdf5,
    "h5py records": lambda a: in_hdf5(records(a)),
    "frame": frame,
    "nullable": lambda a: frame(a).convert_dtypes(),
    "arrow in pandas": lambda a: frame(a).convert_dtypes(dtype_backend="pyarrow"),
    "sparse frame": lambda a: frame(a).astype(pd.SparseDtype(a.dtype, 0)),
    "partly sparse": partly_sparse,
    "index": by_columns(pd.DataFrame, pd.Index),
    "arrow": by_columns(pa.record_batch, pa.array),
    "arrow chunks": by_columns(lambda c: pa.table({k: chunked(v) for k, v in c.items()}), chunked),
    "arrow lists": chunked,
    "csr": lambda a: sparse.csr_matrix(a) if a.ndim == 2 else sparse.csr_array(a),
    "coo": sparse.coo_array,
    "dok": sparse.dok_array,
    "sparse tensor": lambda a: torch.tensor(a).to_sparse(),
    "csr tensor": lambda a: torch.tensor(a).to_sparse_csr() if a.ndim == 2 else a,
    **{f"hub {form}": functools.partial(hub_column, form) for form in FORMATS},
    "polars": lambda a: by_columns(need("polars").DataFrame, need("polars").Series)(a),
    "polars lists": lambda a: need("polars").Series(a.tolist()),
    "zarr": lambda a: need("zarr").array(a, chunks=4),
    "xarray": lambda a: need("xarray").DataArray(a),
    "dask": lambda a: need("dask.array").from_array(a, 4),
    "dask frame": lambda a: need("dask.dataframe").from_pandas(frame(a).reset_index(drop=True), 2),
    "jax": lambda a: need("jax.numpy").asarray(a),
}


def used_everywhere(make, **options):
    torch.manual_seed(0)
    model = compiled(mlp(), sgd, metrics=["accuracy"], seed=0, **options)
    x, y, weights = map(make, (X, Y, WEIGHTS))
    callbacks = [ik.callbacks.BackupAndRestore("backup"), ik.callbacks.ModelCheckpoint("m.pt")]
    given = {"batch_size": 4, "sample_weight": weights}
    return [
        fit(model, x, y, **given, shuffle=True, validation_split=0.2, callbacks=callbacks),
        fit(model, {"input": x}, y, **given, validation_data=(x, y, weights)),
        model.train_on_batch(x, y, weights),
        model.test_on_batch(x, y, weights),
        model.evaluate(x, y, verbose=0, **given),
        model.predict(x, batch_size=4, verbose=0),
        model.predict_on_batch(x),
        model.module.state_dict(),
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_container_serves_wherever_an_array_does(kind, tmp_path, monkeypatch):
    found = []
    for name, make in (("theirs", CONTAINERS[kind]), ("numpy", np.asarray)):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        found.append(used_everywhere(make, micro_batch_size=3))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("collate_fn", [None, default_collate])
def test_no_more_than_a_batch_is_read_at_once(collate_fn):
    x, y, model = Stored(X), Stored(Y), compiled(mlp())
    given = {"batch_size": 4, "collate_fn": collate_fn}
    fit(model, x, y, shuffle=True, validation_split=0.4, **given)
    model.predict(x, verbose=0, **given)
    assert (x.most, y.most) == (4, 4)


@pytest.mark.parametrize("kind", ["csr", "sparse frame", "partly sparse"])
def test_sparse_data_is_never_dense_whole(kind, in_own_folder):
    x = sparse.random_array((100_000, 200), density=1e-3, rng=0).tocsr()
    if kind != "csr":
        x = pd.DataFrame.sparse.from_spmatrix(x).astype(pd.SparseDtype(float, 0))
    if kind == "partly sparse":
        x[0] = 1.0
    model, y = compiled(mlp(200)), np.arange(100_000) % 3
    model.train_on_batch(torch.zeros(2, 200), y[:2])
    backup = ik.callbacks.BackupAndRestore("backup")
    tracemalloc.start()
    try:
        fit(model, x, y, batch_size=8, steps_per_epoch=2, validation_split=1e-4, callbacks=[backup])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100_000 * 200 * 8 / 10


@pytest.mark.parametrize("kind", ["stored", "csr", "sparse tensor", "hub None"])
def test_a_backup_of_other_values_is_refused(kind, in_own_folder):
    make, backup = CONTAINERS[kind], ik.callbacks.BackupAndRestore("b", delete_checkpoint=False)
    fit(compiled(mlp()), make(X), Y, callbacks=[backup])
    with pytest.raises(ValueError, match="other values"):
        fit(compiled(mlp()), make(X[::-1].copy()), Y, callbacks=[backup])


@pytest.mark.parametrize("kind", ["stored", "arrow chunks", "hub None", "hub numpy", "polars"])
def test_text_labels_and_sorted_classes_are_noticed_in_any_column(kind):
    make, module = CONTAINERS[kind], mlp()
    model = compiled(copy.deepcopy(module))
    assert fit(model, X, make(NAMES[Y])) == fit(compiled(module), X, Y)
    assert model.class_names == NAMES.tolist()
    with pytest.raises(ValueError, match="class 2 occurs only there"):
        fit(model, X, make(np.sort(Y)), validation_split=0.4)


def test_hdf5s_text_is_labels_too():
    model = compiled(mlp())
    fit(model, X, in_hdf5(NAMES[Y].astype(object)))
    assert model.class_names == NAMES.tolist()


WITH_GAPS = {
    "masked": lambda values: np.ma.masked_equal([each or 0 for each in values], 0),
    "nullable": lambda values: pd.array(values, "Int64"),
    "arrow": lambda values: pa.chunked_array([values[:2], values[2:]]),
    "hub": lambda values: datasets.Dataset.from_dict({"values": values})["values"],
}


@pytest.mark.parametrize("kind", WITH_GAPS)
def test_a_missing_value_is_nan(kind):
    found = ik.Model(nn.Identity()).predict(WITH_GAPS[kind]([1, 2, None, 4]), 2, verbose=0)
    np.testing.assert_array_equal(found, np.array([1, 2, np.nan, 4], "float32"), strict=True)


@pytest.mark.parametrize("kind", ["arrow", "polars"])
def test_a_tables_names_and_categories_are_remembered_across_libraries(kind):
    convert = pa.Table.from_pandas if kind == "arrow" else need("polars").from_pandas
    table = pd.DataFrame({"size": [1.5, 2], "city": pd.Categorical(["Rome", "Oslo"])})
    model = ik.Model(nn.Identity())
    assert model.predict(convert(table), verbose=0).tolist() == [[1.5, 1], [2, 0]]
    later = np.rec.fromarrays([["Rome"], [3.0]], names=["city", "size"])
    assert model.predict(later, verbose=0).tolist() == [[3, 1]]
    with pytest.raises(ValueError, match="not numbers: name"):
        model.predict(convert(pd.DataFrame({"age": [1], "name": ["Ada"]})), verbose=0)


@pytest.mark.parametrize("kind", ["arrow lists", "hub None", "hub torch"])
def test_a_ragged_column_is_a_list_even_where_a_batchs_rows_are_alike(kind):
    class Sums(nn.Module):
        def forward(self, rows):
            assert isinstance(rows, list)
            return torch.stack([row.sum() for row in rows])

    rows = np.array([[1], [2], [3, 4], [5], [6]], object)
    found = ik.Model(Sums()).predict(CONTAINERS[kind](rows), batch_size=2, verbose=0)
    assert found.tolist() == [1, 2, 7, 5, 6]


class Keywords(nn.Linear):
    def forward(self, values, labels):
        return nn.functional.cross_entropy(super().forward(values), labels)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("streams", [False, True])
def test_a_data_set_of_the_hub_trains_alike_in_every_format(form, streams):
    need(form) if form in ("polars", "jax") else None
    rows, module = datasets.Dataset.from_dict({"values": X, "labels": Y}), Keywords(5, 3)
    rows = (rows.to_iterable_dataset() if streams else rows).with_format(form)
    twin = copy.deepcopy(module)
    for each, x in ((module, rows), (twin, {"values": X, "labels": Y})):
        fit(compiled(each, sgd, None), x, batch_size=4, validation_data=x)
    assert_same(module, twin)
