# pragma version 0.4.3
# pragma evm-version cancun
"""
@title AutomationLens
@license MIT
@notice Makes many jobs' reads in one `eth_call`, each as a run would, and measures their gas.
@dev It is never deployed. The call carries this creation code, and the constructor reverts with
     its answers, so it needs nothing of the endpoint that a plain call does not.
"""


struct Read:
    account: address  # whose call it is, undone afterwards; zero for a static read
    target: address
    gas: uint256
    data: Bytes[4096]


struct StaticRead:
    target: address
    gas: uint256
    data: Bytes[4096]


struct StaticAnswer:
    ok: bool
    data: Bytes[1024]


struct Answer:
    ok: bool
    gas_used: uint256
    data: Bytes[1024]


MAX_READS: constant(uint256) = 128
# What the interpreter or an account needs beside the read, and then the answers' encoding.
RESERVE: constant(uint256) = 1_500_000


@deploy
def __init__(interpreter: address, reads: DynArray[Read, MAX_READS]):
    """
    @notice Reverts with `Answer[]`, for as many of `reads` as the call's gas was enough for.
    """
    answers: DynArray[Answer, MAX_READS] = []
    for read: Read in reads:
        before: uint256 = msg.gas
        if before < read.gas + read.gas // 16 + RESERVE:
            break
        # Neither call may revert the whole, whatever a stranger's job asks for.
        answer: StaticAnswer = empty(StaticAnswer)
        returned: bool = False
        if read.account == empty(address):
            one: DynArray[StaticRead, 1] = [
                StaticRead(target=read.target, gas=read.gas, data=read.data)
            ]
            encoded: Bytes[1216] = b""
            returned, encoded = raw_call(
                interpreter,
                abi_encode(one, method_id=method_id("readMany((address,uint256,bytes)[])")),
                max_outsize=1216,
                is_static_call=True,
                revert_on_failure=False,
            )
            if returned:
                answer = abi_decode(encoded, DynArray[StaticAnswer, 1])[0]
        else:
            outcome: Bytes[1025] = b""
            returned, outcome = raw_call(
                read.account,
                abi_encode(
                    read.target,
                    read.gas,
                    read.data,
                    method_id=method_id("simulate(address,uint256,bytes)"),
                ),
                max_outsize=1025,
                revert_on_failure=False,
            )
            if len(outcome) > 0 and slice(outcome, 0, 1) == x"01":
                answer.ok = True
                answer.data = convert(slice(outcome, 1, len(outcome) - 1), Bytes[1024])
        answers.append(Answer(ok=answer.ok, gas_used=before - msg.gas, data=answer.data))
    raw_revert(abi_encode(answers))
