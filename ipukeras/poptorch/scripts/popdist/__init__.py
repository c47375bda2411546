"""This is PopDist as a program sees it when `poprun` has not started it, with one instance."""


def isPopdistEnvSet() -> bool:
    return False


def init() -> None:
    """One instance has nothing to connect to."""


def getInstanceIndex() -> int:
    return 0


def getNumInstances() -> int:
    return 1


getLocalInstanceIndex = getReplicaIndexOffset = getInstanceIndex
getNumLocalReplicas = getNumTotalReplicas = getNumIpusPerReplica = getNumInstances
