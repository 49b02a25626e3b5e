"""The files that a user takes away, one format to a module.

    calls       the call of the model that a graph file stands for
    sizes       which axes of that call a file may leave free
    pt2, onnx   graph files; `candidates` makes and scores them for `deploy`
    graphs      editing an ONNX file: `sparse` leaves out its zeros, and `precisions` quantises it
    hf          `hf/`, a folder for transformers
    adapters    `adapter/`, a folder for peft
    timing      the timer, for models and files alike

To add a graph format, write a class like `onnx.OnnxFile`, and list it in `candidates.FORMATS`. To add a folder, write a
function like `hf.export_pretrained`, and call it in the export job.
"""
