"""The flags of trtexec 8 to 11 that onnxtrt-build does not act on. A trailing `=` marks one that takes a value."""

_TIMING = "no timing run follows the build. Add --benchmark for one."
_DLA = "onnxtrt builds for the GPU. For a DLA, write the repaired graph with --save-onnx, and give that to trtexec."

# Accepted, with one line that gives the reason.
NO_EFFECT = {
    "iterations= duration= warmUp= sleepTime= idleTime= avgRuns= percentile= infStreams= streams= threads exposeDMA "
    "noDataTransfers includeDataTransfers useManagedMemory useSpinWait noSpinWait separateProfileRun useProfile= "
    "persistentCacheRatio= allocationStrategy= timeDeserialize timeRefit exportTimes= useRuntime= leanDLLPath= "
    "asyncFileReader": _TIMING,
    "useCudaGraph noCudaGraph": "a plan is the same either way, and onnxtrt uses CUDA graphs wherever it can.",
    "skipInference buildOnly": "with a GPU the engine is always run, to check it. It is timed only with --benchmark.",
    "dumpProfile exportProfile= dumpLayerInfo exportLayerInfo=": (
        "--benchmark lists the slowest layers, and --report FILE describes the model."
    ),
    "dumpOutput exportOutput= dumpRawBindingsToFile dumpOptimizationProfile dumpRefit": (
        "--report FILE has the shapes, and the error of each output."
    ),
    "loadInputs= refPair= loadRefOutputs= accuracyAlgorithm= accuracyThreshold=": (
        "results are compared with the model's own. Give data with --inputs, and a limit with --tolerance."
    ),
    "markDebug= markUnfusedTensorsAsDebugTensors saveDebugTensors= saveAllDebugTensors=": (
        "inner tensors are compared by themselves when a check fails. --outputs makes one an output."
    ),
    "explicitBatch maxBatch= batch=": "the batch is a dimension like any other, and the shape flags give its range.",
    "stronglyTyped explicitPrecision precisionConstraints= strictTypes": (
        "types are always written into the graph, and TensorRT obeys them."
    ),
    "minShapesCalib= optShapesCalib= maxShapesCalib= calibProfile=": "calibration takes the shapes of --inputs.",
    "minTiming= heuristic maxTactics= tilingOptimizationLevel= l2LimitForTiling= preview=": (
        "TensorRT's default is used. --builderOptimizationLevel sets how hard it searches."
    ),
    "nativeInstanceNorm ni pluginInstanceNorm pi decomposableAttentions= uint8AsymmetricQuantizationDLA "
    "reportCapabilityDLA adjustForDLA enablePluginOverride": "onnxtrt chooses the form of each operator that builds.",
    "allowGPUFallback layerDeviceTypes=": "every layer is on the GPU.",
    "excludeLeanRuntime ignoreParsedPluginLibs": "a version-compatible plan keeps the runtime that it is checked with.",
    "tempdir= tempfileControls=": "set TMPDIR to choose the folder for temporary files.",
    "monitorMemory": "--report FILE has the GPU memory that the model needs.",
}

# Going on without these would give a plan other than the one that was asked for.
REFUSED = {
    "loadEngine= getPlanVersionOnly": (
        "onnxtrt-build starts from the model. To check a plan, run: onnxtrt-diff MODEL.onnx PLAN"
    ),
    "calib=": "a calibration cache is for implicit int8, which TensorRT has dropped. Use --int8 --inputs DATA.",
    "int4": "quantise the weights to int4 before the export, and leave this flag out: such files convert as they are.",
    "refit weightless stripWeights stripAllWeights refitFromOnnx=": (
        "rewrites fold and rename weights, so a refit from the ONNX file would be wrong. Build again for new weights."
    ),
    "allowWeightStreaming weightStreamingBudget=": (
        "an engine is checked with all of its weights on the GPU. Use --fp16 or --int8 to make them smaller."
    ),
    "useDLACore= buildDLAStandalone": _DLA,
    "safe consistency restricted dumpKernelText= safetyPlugins= remoteAutoTuningConfig=": (
        "onnxtrt builds no safety-certified engines. Write the repaired graph with --save-onnx, and give it to trtexec."
    ),
    "setPluginsToSerialize=": "load the library with --plugins, and ship it beside the plan.",
    "setBuildRoute= helpBuildRoute tuneBuildRoutes= tuneBuildRouteFile= tuningSearch= tuningCacheFile= tuningTimeOut= "
    "tuningResultFile= saveAllEngines continue dryRun": (
        "onnxtrt does not tune build routes. Write the repaired graph with --save-onnx, and tune that with trtexec."
    ),
    "errorOnTimingCacheMiss": "a miss would pass for a node that TensorRT lacks. Give --timingCacheFile alone.",
    "deploy= model= uff= uffInput= uffNHWC": "TensorRT reads Caffe and UFF no longer. Convert the model to ONNX.",
}
